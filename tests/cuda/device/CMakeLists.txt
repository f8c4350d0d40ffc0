if(NOT HCCL_CUDA OR NOT HCCL_NVCC)
  return()
endif()

set(ptx ${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx)
add_custom_command(
  OUTPUT ${ptx}
  COMMAND ${HCCL_NVCC} --ptx -arch=compute_${HCCL_CUDA_ARCHITECTURE} --allow-unsupported-compiler
          -std=c++17 -I${PROJECT_SOURCE_DIR}/include -x cu ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cuh
          -o ${ptx}
  DEPENDS kernels.cuh ${PROJECT_SOURCE_DIR}/include/hccl/device.cuh
          ${PROJECT_SOURCE_DIR}/include/hccl/cuda.h
  VERBATIM)
hccl_test(cuda_device_test SOURCES device_test.cc ${ptx} USES cuda_mock hccl_test_trial
          LABELS threads)
target_compile_definitions(cuda_device_test PRIVATE HCCL_TEST_KERNELS="${ptx}")
