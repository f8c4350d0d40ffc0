// Gloo's allreduce over TCP, on hccl's interface, as PyTorch calls it. Its errors are exceptions.
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "mpi_job.h"

namespace hccl::perf {
namespace {

class Gloo final : public MpiJob {
 public:
  Gloo() : context_(std::make_shared<gloo::rendezvous::Context>(rank_, ranks_)) {
    // Otherwise its two threads preempt each other, which makes it up to ten times slower.
    const sched_param parameters{};
    sched_setscheduler(0, SCHED_BATCH, &parameters);
    int job = getpid();
    MPI_Bcast(&job, 1, MPI_INT, 0, MPI_COMM_WORLD);
    const auto folder =
        std::filesystem::temp_directory_path() / ("hccl-race-" + std::to_string(job));
    if (rank_ == 0) std::filesystem::create_directory(folder);
    Barrier();
    gloo::rendezvous::FileStore store(folder);
    const char* interface = std::getenv("HCCL_SOCKET_IFNAME");
    gloo::transport::tcp::attr address;
    address.iface = interface != nullptr ? interface : "lo";
    address.ai_family = AF_INET;
    auto device = gloo::transport::tcp::CreateDevice(address);
    context_->connectFullMesh(store, device);
    Barrier();
    if (rank_ == 0) std::filesystem::remove_all(folder);
  }

  std::string Version() const override { return "Gloo"; }
  bool Has(const Case& c) const override {
    return c.collective == Kind::kAllReduce && c.type.id == hcclFloat32 && c.op.id == hcclSum;
  }
  void Prepare(const Call& call) override { call_ = &call; }
  const std::byte* Result() const override { return call_->recv; }

  void Run() override {
    gloo::AllreduceOptions options(context_);
    if (!call_->in_place) options.setInput(reinterpret_cast<float*>(call_->send), call_->count);
    options.setOutput(reinterpret_cast<float*>(call_->recv), call_->count);
    options.setReduceFunction(
        static_cast<void (*)(void*, const void*, const void*, size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
  }

 private:
  const std::shared_ptr<gloo::rendezvous::Context> context_;
  const Call* call_ = nullptr;
};

}  // namespace
}  // namespace hccl::perf

hccl::perf::MpiBackend* hcclPerfStartMpi() { return new hccl::perf::Gloo; }
