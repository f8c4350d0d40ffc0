hccl_test(offload_test SOURCES executor_test.cc multiplexer_test.cc offload_test.cc worker_test.cc
          USES hccl_compiler hccl_offload LABELS threads)
