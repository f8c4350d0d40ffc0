# scripts/install-packages installs all of these.

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(absl REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc>=2.4)

# Optional. libibverbs, libfabric and libcuda are loaded at run time, so only their headers are
# needed here. nvcc builds the peer path's kernel.
option(HCCL_CUDA "Support CUDA, if its toolkit is found" ON)
if(HCCL_CUDA)
  find_program(HCCL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  cmake_path(GET HCCL_NVCC PARENT_PATH cuda_bin)
  find_path(HCCL_CUDA_INCLUDE_DIR cudaTypedefs.h HINTS ${cuda_bin}/.. ENV CUDA_HOME ENV CUDA_PATH
            PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
endif()
if(NOT HCCL_CUDA_INCLUDE_DIR)
  set(HCCL_CUDA OFF)
endif()
find_path(HCCL_VERBS_INCLUDE_DIR infiniband/verbs.h)
find_path(HCCL_OFI_INCLUDE_DIR rdma/fabric.h PATHS /opt/amazon/efa/include)

# Debian's openmpi-bin has an mpicc but no headers, and FindMPI takes that for a fatal error.
find_program(HCCL_MPICC mpicc)
set(mpicc_fails OFF)
if(HCCL_MPICC AND NOT MPI_C_COMPILER AND NOT MPI_HOME AND NOT DEFINED ENV{MPI_HOME})
  execute_process(COMMAND ${HCCL_MPICC} -E -include mpi.h -xc /dev/null
                  RESULT_VARIABLE mpicc_fails OUTPUT_QUIET ERROR_QUIET)
endif()
if(mpicc_fails)
  message(STATUS "MPI is left out, since ${HCCL_MPICC} cannot include mpi.h")
else()
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS C CXX)
endif()
