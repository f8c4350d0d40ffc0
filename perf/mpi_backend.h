// The MPI side of --compare mpi. It is a module of its own, so that hccl-perf runs without MPI.
#pragma once

#include <memory>
#include <string>

#include "call.h"

namespace hccl::perf {

// Constructing one initializes MPI.
class MpiBackend : public Backend {
 public:
  virtual hcclResult_t InitComm(hcclComm_t* comm) = 0;
  virtual std::string Version() const = 0;
  // Whether MPI has this type with this operation.
  virtual bool Has(const Case& c) const = 0;
  virtual void Barrier() = 0;
  // Waits for the other ranks, so a rank that has failed exits without it.
  virtual void Finalize() = 0;
};

// Throws, with the remedy, if there is no module or this process was not started by mpirun.
// `command` is this process's command line.
std::unique_ptr<MpiBackend> LoadMpi(const std::string& command);

}  // namespace hccl::perf

// The module's one export.
extern "C" __attribute__((visibility("default"))) hccl::perf::MpiBackend* hcclPerfStartMpi();
