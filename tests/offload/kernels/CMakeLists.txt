# There are no threads here, but only ASan can see a read past the end of an array.
if(HCCL_SANITIZE MATCHES address)
  set(labels threads)
endif()
hccl_test(kernels_test SOURCES reduce_test.cc reference_test.cc shortcuts_test.cc
          USES hccl_kernels hccl_test_reference LABELS ${labels})
hccl_test(wire_kernels_test SOURCES wire_test.cc USES hccl_kernels hccl_test_reference
          LABELS ${labels})

# These programs are built only when asked for.
function(kernel_program name source)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE hccl_kernels hccl_test_reference)
endfunction()
kernel_program(kernel_times times.cc)  # The figures of docs/performance.md.
kernel_program(wire_times wire_times.cc)  # Those of docs/wire.md.
kernel_program(wire_encode wire_encode.cc)  # For wire_torchao.py.
