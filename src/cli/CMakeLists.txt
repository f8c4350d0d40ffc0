file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(hccl_cli ${sources})
set_target_properties(hccl_cli PROPERTIES OUTPUT_NAME hccl)
target_link_libraries(hccl_cli PRIVATE hccl hccl_chart hccl_comm hccl_kernels hccl_print
                                       hccl_transport hccl_verify CLI11::CLI11)
# The heavy work is in the libraries, so optimising this would only lengthen the build.
target_compile_options(hccl_cli PRIVATE -O0)
install(TARGETS hccl_cli)
