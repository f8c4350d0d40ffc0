hccl_test(verify_test SOURCES algorithms_test.cc mutation_test.cc wire_test.cc USES hccl_verify)
