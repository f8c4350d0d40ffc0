hccl_test(cli_test SOURCES commands_test.cc run_test.cc status_test.cc
          USES hccl_topology nlohmann_json::nlohmann_json util)
target_compile_definitions(cli_test PRIVATE HCCL_COMMAND="$<TARGET_FILE:hccl_cli>")
add_dependencies(cli_test hccl_cli hccl_perf)
