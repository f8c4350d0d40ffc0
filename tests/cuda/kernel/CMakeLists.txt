if(HCCL_CUDA AND HCCL_NVCC)
  hccl_test(cuda_kernel_test SOURCES fold_test.cc
            USES cuda_mock hccl_cuda_kernel hccl_kernels hccl_test_reference LABELS memory)
endif()
