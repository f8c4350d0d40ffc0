hccl_test(offload_test SOURCES backoff_test.cc executor_test.cc multiplexer_test.cc offload_test.cc
                               sharing_test.cc worker_test.cc
          USES hccl_compiler hccl_offload LABELS threads)

# The figures of docs/performance.md. It is built only when asked for.
add_executable(engine_rate EXCLUDE_FROM_ALL engine_rate.cc)
set_target_properties(engine_rate PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(engine_rate PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(engine_rate PRIVATE hccl_compiler hccl_offload)
