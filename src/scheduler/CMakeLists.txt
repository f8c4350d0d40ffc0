hccl_module(scheduler USES hccl_offload)
hccl_tune(hccl_scheduler)
