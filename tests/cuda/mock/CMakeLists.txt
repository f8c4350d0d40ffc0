if(NOT HCCL_CUDA)
  return()
endif()

add_library(cuda_mock SHARED contexts.cc copies.cc fold.cc graphs.cc kernels.cc lanes.cc
                               memory.cc streams.cc)
set_target_properties(cuda_mock PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/cuda-mock)
target_include_directories(cuda_mock PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cuda_mock SYSTEM PUBLIC ${HCCL_CUDA_INCLUDE_DIR})
target_link_libraries(cuda_mock PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(cuda_mock PRIVATE -O0)
if(NOT HCCL_SANITIZE)
  set_source_files_properties(fold.cc PROPERTIES COMPILE_OPTIONS -O1 SKIP_UNITY_BUILD_INCLUSION ON)
endif()
# Its threads outlive dlclose.
target_link_options(cuda_mock PRIVATE LINKER:-z,nodelete)
# A RUNPATH yields to LD_LIBRARY_PATH, which is how the same programs get the real driver.
target_link_options(cuda_mock INTERFACE LINKER:--enable-new-dtags,--no-as-needed)

hccl_test(cuda_mock_test SOURCES mock_test.cc USES cuda_mock LABELS threads)
