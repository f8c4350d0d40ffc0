hccl_test(topology_test SOURCES description_test.cc topology_test.cc
          USES hccl_test_ranks hccl_topology)
hccl_test(topology_jobs_test SOURCES jobs_test.cc USES hccl_test_trial)
if(NOT HCCL_SANITIZE)
  add_test(NAME shaped_net_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/shaped_net_test.sh
                                        ${PROJECT_SOURCE_DIR}/scripts/shaped-net)
  set_tests_properties(shaped_net_test PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77
                                                  ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
