hccl_test(scheduler_test SOURCES scheduler_test.cc USES hccl_scheduler LABELS threads)
