hccl_test(cli_test SOURCES commands_test.cc run_test.cc status_test.cc
          USES hccl_topology nlohmann_json::nlohmann_json util)
target_compile_definitions(cli_test PRIVATE HCCL_COMMAND="$<TARGET_FILE:hccl_cli>")
add_dependencies(cli_test hccl_cli hccl_perf)
if(NOT HCCL_SANITIZE)
  add_test(NAME test_rdma_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/test_rdma_test.sh
                                       ${PROJECT_SOURCE_DIR}/scripts/test-rdma)
  set_tests_properties(test_rdma_test PROPERTIES TIMEOUT 300
                                                 ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
