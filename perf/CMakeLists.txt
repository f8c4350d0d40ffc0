set(mpi_module hccl-perf-mpi)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/(mpi_module|gpu_cuda|gpu_absent).cc$")
add_executable(hccl_perf ${sources})
if(HCCL_CUDA)
  target_sources(hccl_perf PRIVATE gpu_cuda.cc)
  target_link_libraries(hccl_perf PRIVATE hccl_cuda_driver)
else()
  target_sources(hccl_perf PRIVATE gpu_absent.cc)
endif()
set_target_properties(hccl_perf PROPERTIES OUTPUT_NAME hccl-perf)
target_link_libraries(hccl_perf PRIVATE hccl::hccl hccl_algos hccl_chart hccl_topology CLI11::CLI11
                                        nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
file(RELATIVE_PATH built_bin_to_lib ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
     ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_compile_definitions(hccl_perf PRIVATE HCCL_MPI_MODULE="lib${mpi_module}.so"
                                             HCCL_BUILT_LIB_FOLDER="${built_bin_to_lib}"
                                             HCCL_INSTALLED_LIB_FOLDER="${bin_to_lib}")
# These are not timed, and their libraries' templates are slow to optimise.
set_source_files_properties(command_line.cc export.cc PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS hccl_perf)

if(MPI_CXX_FOUND)
  add_library(hccl_perf_mpi MODULE mpi_module.cc)
  set_target_properties(hccl_perf_mpi PROPERTIES OUTPUT_NAME ${mpi_module}
                                                 INSTALL_RPATH_USE_LINK_PATH ON)
  target_include_directories(hccl_perf_mpi PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(hccl_perf_mpi PRIVATE hccl::hccl MPI::MPI_CXX)
  add_dependencies(hccl_perf hccl_perf_mpi)
  install(TARGETS hccl_perf_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

add_executable(growth EXCLUDE_FROM_ALL growth/growth.cc)
target_link_libraries(growth PRIVATE hccl::hccl)
