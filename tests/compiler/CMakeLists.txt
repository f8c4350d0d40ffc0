file(GLOB passes CONFIGURE_DEPENDS passes/*_test.cc)
hccl_test(compiler_test SOURCES cost_test.cc cost_model_test.cc options_test.cc wire_cost_test.cc
                                ${passes} USES hccl_compiler hccl_print)
hccl_test(host_levels_test SOURCES host_levels_test.cc USES hccl_verify)
