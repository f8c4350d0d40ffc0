hccl_test(parse_test SOURCES parse_test.cc USES hccl_base hccl_test_ranks)
hccl_test(running_clock_test SOURCES running_clock_test.cc USES hccl_base)
