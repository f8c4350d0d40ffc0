add_library(hccl_test_trial STATIC trial.cc)
target_link_libraries(hccl_test_trial PUBLIC hccl_test_ranks hccl_test_reference)
target_compile_options(hccl_test_trial PRIVATE -O0)

hccl_test(api_test SOURCES collectives_test.cc counters_test.cc estimates_test.cc from_c.c
                           handles_test.cc ordering_test.cc range_test.cc
          USES hccl_algos hccl_test_trial LABELS threads)
hccl_test(wire_test SOURCES wire_test.cc USES hccl_algos hccl_test_trial LABELS threads)
if(HCCL_VERBS_INCLUDE_DIR)
  target_sources(wire_test PRIVATE on_verbs_mock.cc)
  target_link_libraries(wire_test PRIVATE verbs_mock ${CMAKE_DL_LIBS})
  target_compile_definitions(wire_test PRIVATE VERBS_FRONT="$<TARGET_FILE:verbs_mock_front>")
  add_dependencies(wire_test verbs_mock_front)
  add_test(NAME wire_test_on_verbs_mock COMMAND wire_test --gtest_brief=1)
  set_tests_properties(wire_test_on_verbs_mock PROPERTIES TIMEOUT 300
                       ENVIRONMENT "HCCL_TEST_TRANSPORT=verbs;HCCL_TEST_VERBS_MOCK=1")
endif()
set_source_files_properties(from_c.c PROPERTIES COMPILE_OPTIONS "-std=c11;-pedantic-errors")

if(NOT HCCL_SANITIZE)
  hccl_test(resources_test SOURCES resources_test.cc USES hccl_test_trial)
  add_test(NAME install_test
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${CMAKE_COMMAND}
                   ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR} ${CMAKE_C_COMPILER}
                   ${PROJECT_SOURCE_DIR}/examples/allreduce.c)
  set_tests_properties(install_test PROPERTIES TIMEOUT 300 ENVIRONMENT HCCL_SOCKET_IFNAME=lo)
endif()

hccl_test(quantize_test SOURCES quantize_test.cc USES hccl_test_ranks LABELS threads)
