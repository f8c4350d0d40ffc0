# There are no threads here, but only ASan can see a read past the end of an array.
if(HCCL_SANITIZE MATCHES address)
  set(labels threads)
endif()
hccl_test(kernels_test SOURCES reduce_test.cc reference_test.cc shortcuts_test.cc
          USES hccl_kernels hccl_test_reference LABELS ${labels})

# The figures of docs/performance.md. It is built only when asked for.
add_executable(kernel_times EXCLUDE_FROM_ALL times.cc)
set_target_properties(kernel_times PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(kernel_times PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(kernel_times PRIVATE hccl_kernels hccl_test_reference)
