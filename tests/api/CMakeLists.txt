add_library(hccl_test_trial STATIC trial.cc)
target_link_libraries(hccl_test_trial PUBLIC hccl_test_ranks hccl_test_reference)
target_compile_options(hccl_test_trial PRIVATE -O0)

hccl_test(api_test SOURCES collectives_test.cc counters_test.cc from_c.c handles_test.cc
                           ordering_test.cc range_test.cc
          USES hccl_algos hccl_test_trial LABELS threads)
hccl_test(wire_test SOURCES wire_test.cc USES hccl_algos hccl_test_trial LABELS threads)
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
