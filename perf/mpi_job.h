// What every backend that is started by mpirun shares. MPI's errors end the job.
#pragma once

#include "hccl/mpi.h"
#include "mpi_backend.h"

namespace hccl::perf {

class MpiJob : public MpiBackend {
 public:
  MpiJob() {
    // The lowest thread level, at which MPI takes no locks. hccl's threads never call it.
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  }

  hcclResult_t InitComm(hcclComm_t* comm) final {
    return hcclCommInitFromMpi(comm, MPI_COMM_WORLD);
  }
  void Barrier() final { MPI_Barrier(MPI_COMM_WORLD); }
  void Finalize() override { MPI_Finalize(); }

  // These defaults serve libraries that have only blocking calls.
  void Submit() override { Run(); }
  void Wait() override {}

 protected:
  int rank_ = 0;
  int ranks_ = 0;
};

}  // namespace hccl::perf
