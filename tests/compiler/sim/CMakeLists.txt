hccl_test(sim_test SOURCES sim_test.cc USES hccl_compiler)
