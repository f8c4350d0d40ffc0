# An object library, since nothing refers to its tests and a linker would drop them from an archive.
file(GLOB conformance CONFIGURE_DEPENDS conformance*.cc)
add_library(hccl_link_conformance OBJECT ${conformance} link_pair.cc traffic.cc)
target_include_directories(hccl_link_conformance PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(hccl_link_conformance PUBLIC hccl_transport GTest::gmock)
target_compile_options(hccl_link_conformance PRIVATE -O0)
if(HCCL_SANITIZE MATCHES thread)
  target_compile_definitions(hccl_link_conformance PRIVATE HCCL_TEST_TSAN)
endif()

hccl_test(shm_test SOURCES copy_tuner_test.cc memory_test.cc shm_test.cc
          USES hccl_link_conformance LABELS threads)
hccl_test(tcp_test SOURCES link_set_test.cc rails_test.cc tcp_rails_test.cc tcp_test.cc
          USES hccl_link_conformance LABELS memory)

add_executable(checked_job checked_job.c)
set_target_properties(checked_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(checked_job PRIVATE hccl::hccl)
if(NOT HCCL_SANITIZE)
  add_test(NAME tcp_reset_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tcp_reset_test.sh
                                       $<TARGET_FILE:checked_job>)
  set_tests_properties(tcp_reset_test PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
  add_test(NAME cut_rails_test COMMAND ${PROJECT_SOURCE_DIR}/scripts/cut-rails tcp 2)
  set_tests_properties(cut_rails_test PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                                                 ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
