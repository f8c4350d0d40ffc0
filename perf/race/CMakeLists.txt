# Modules that take MPI's place in `hccl-perf --compare mpi`. Only scripts/race builds them.
function(hccl_race_module name)
  add_library(race_${name} MODULE EXCLUDE_FROM_ALL ${name}.cc)
  target_include_directories(race_${name} PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(race_${name} PRIVATE hccl::hccl MPI::MPI_CXX ${ARGN})
endfunction()

hccl_race_module(bare_loop PkgConfig::hwy)
if(NOT CMAKE_CROSSCOMPILING)
  target_compile_options(race_bare_loop PRIVATE -march=native)
endif()

find_library(HCCL_GLOO gloo)
if(HCCL_GLOO)
  hccl_race_module(gloo ${HCCL_GLOO})
endif()
