#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "mpi_backend.h"

namespace hccl::perf {
namespace {

std::filesystem::path FindModule() {
  const std::filesystem::path bin = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  for (const char* folder : {HCCL_INSTALLED_LIB_FOLDER, HCCL_BUILT_LIB_FOLDER}) {
    std::filesystem::path module = bin / folder / HCCL_MPI_MODULE;
    if (std::filesystem::exists(module)) return module;
  }
  throw std::runtime_error("--compare mpi needs " HCCL_MPI_MODULE ", which is not in " +
                           (bin / HCCL_INSTALLED_LIB_FOLDER).lexically_normal().string() +
                           "; install MPI (libopenmpi-dev on Debian) and build hccl again");
}

bool StartedForMpi() {
  return std::getenv("OMPI_COMM_WORLD_SIZE") || std::getenv("PMIX_RANK") || std::getenv("PMI_RANK");
}

}  // namespace

std::unique_ptr<MpiBackend> LoadMpi(const std::string& command) {
  const std::filesystem::path path = FindModule();
  if (!StartedForMpi()) {
    throw std::runtime_error(
        "--compare mpi needs ranks that MPI started. Run:\n  mpirun -np 2 --bind-to core " +
        command);
  }
  // The symbols are global, because MPI's own plug-ins may need them. It is never unloaded.
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* start = module ? dlsym(module, "hcclPerfStartMpi") : nullptr;
  if (!start) throw std::runtime_error(std::string("--compare mpi cannot load MPI: ") + dlerror());
  return std::unique_ptr<MpiBackend>(reinterpret_cast<decltype(&hcclPerfStartMpi)>(start)());
}

}  // namespace hccl::perf
