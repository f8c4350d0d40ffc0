if(NOT HCCL_VERBS_INCLUDE_DIR)
  message(STATUS "No infiniband/verbs.h: the verbs tests are not built")
  return()
endif()

set(mock_sources mock_controls.cc mock_objects.cc mock_timing.cc mock_traffic.cc)
add_library(verbs_mock STATIC ${mock_sources})
target_include_directories(verbs_mock PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(verbs_mock SYSTEM PUBLIC ${HCCL_VERBS_INCLUDE_DIR})
target_link_libraries(verbs_mock PUBLIC hccl_base GTest::gtest)
target_compile_options(verbs_mock PRIVATE -O0)

add_library(verbs_mock_front SHARED mock_front.cc)
set_target_properties(verbs_mock_front PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/verbs-mock)
target_include_directories(verbs_mock_front SYSTEM PRIVATE ${HCCL_VERBS_INCLUDE_DIR})
target_link_libraries(verbs_mock_front PRIVATE hccl_base)

hccl_test(verbs_test SOURCES mock_test.cc port_test.cc rails_test.cc transport_test.cc
          USES hccl_link_conformance verbs_mock LABELS memory)
hccl_test(verbs_timing_test SOURCES mock_job.cc timing_test.cc
          USES hccl_comm verbs_mock)
hccl_test(verbs_fallback_test SOURCES fallback_test.cc USES hccl_test_ranks verbs_mock GTest::gmock
          ${CMAKE_DL_LIBS})
target_compile_definitions(verbs_fallback_test PRIVATE VERBS_FRONT="$<TARGET_FILE:verbs_mock_front>")
add_dependencies(verbs_fallback_test verbs_mock_front)
hccl_test(verbs_device_test SOURCES device_test.cc USES hccl_link_conformance)

# The figures of docs/performance.md. It is built only when asked for.
add_executable(verbs_counts EXCLUDE_FROM_ALL counts.cc mock_job.cc ${mock_sources})
set_target_properties(verbs_counts PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(verbs_counts PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(verbs_counts PRIVATE hccl_comm GTest::gtest)
