file(GLOB trace_command CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cli/trace*.cc)
hccl_test(comm_test SOURCES comm_test.cc observer_test.cc tcp_warning_test.cc ${trace_command}
          USES hccl_comm hccl_test_ranks)
