// oneCCL's collectives on host memory, through its own API. Its errors are exceptions.
#include <functional>
#include <oneapi/ccl.hpp>
#include <optional>
#include <string>

#include "mpi_job.h"

namespace hccl::perf {
namespace {

constexpr ccl::datatype kFloat = ccl::datatype::float32;
constexpr ccl::reduction kSum = ccl::reduction::sum;

class OneCcl final : public MpiJob {
 public:
  OneCcl() {
    ccl::init();
    ccl::shared_ptr_class<ccl::kvs> store;
    ccl::kvs::address_type address{};
    if (rank_ == 0) {
      store = ccl::create_main_kvs();
      address = store->get_address();
    }
    MPI_Bcast(address.data(), static_cast<int>(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
    if (rank_ != 0) store = ccl::create_kvs(address);
    comm_.emplace(ccl::create_communicator(ranks_, rank_, store));
  }

  std::string Version() const override {
    const ccl::library_version version = ccl::get_library_version();
    return "oneCCL " + std::to_string(version.major) + '.' + std::to_string(version.minor);
  }
  bool Has(const Case& c) const override {
    return c.collective != Kind::kGather && c.collective != Kind::kScatter &&
           c.type.id == hcclFloat32 && (!Reduces(c.collective) || c.op.id == hcclSum);
  }
  void Finalize() override {
    run_ = nullptr;
    comm_.reset();
    MpiJob::Finalize();
  }

  void Prepare(const Call& call) override {
    call_ = &call;
    const Call& c = call;
    switch (c.collective) {
      case Kind::kAllReduce:
        return Bind<ccl::allreduce_attr>([&](const auto& cached) {
          return ccl::allreduce(c.send, c.recv, c.count, kFloat, kSum, *comm_, cached);
        });
      case Kind::kAllGather:
        return Bind<ccl::allgather_attr>([&](const auto& cached) {
          return ccl::allgather(c.send, c.recv, c.count, kFloat, *comm_, cached);
        });
      case Kind::kReduceScatter:
        return Bind<ccl::reduce_scatter_attr>([&](const auto& cached) {
          return ccl::reduce_scatter(c.send, c.recv, c.count, kFloat, kSum, *comm_, cached);
        });
      case Kind::kAllToAll:
        return Bind<ccl::alltoall_attr>([&](const auto& cached) {
          return ccl::alltoall(c.send, c.recv, c.count, kFloat, *comm_, cached);
        });
      case Kind::kAllToAllV:
        return Bind<ccl::alltoallv_attr>([&](const auto& cached) {
          return ccl::alltoallv(c.send, c.send_layout.counts, c.recv, c.recv_layout.counts, kFloat,
                                *comm_, cached);
        });
      case Kind::kBroadcast:
        return Bind<ccl::broadcast_attr>([&](const auto& cached) {
          return ccl::broadcast(c.send, c.recv, c.count, kFloat, c.root, *comm_, cached);
        });
      case Kind::kReduce:
        return Bind<ccl::reduce_attr>([&](const auto& cached) {
          return ccl::reduce(c.send, c.recv, c.count, kFloat, kSum, c.root, *comm_, cached);
        });
      case Kind::kSendRecv:
        run_ = [&] {
          ccl::group_start();
          ccl::event sent = ccl::send(c.send, c.count, kFloat, (rank_ + 1) % ranks_, *comm_);
          ccl::event received =
              ccl::recv(c.recv, c.count, kFloat, (rank_ + ranks_ - 1) % ranks_, *comm_);
          ccl::group_end();
          sent.wait();
          received.wait();
        };
        return;
      default:
        run_ = [&] { ccl::barrier(*comm_).wait(); };
    }
  }

  void Run() override { run_(); }
  const std::byte* Result() const override { return call_->recv; }

 private:
  // oneCCL builds a call's schedule anew each time, unless it is asked to cache it under a name.
  template <typename Attributes>
  void Bind(auto start) {
    auto cached = ccl::create_operation_attr<Attributes>();
    cached.template set<ccl::operation_attr_id::to_cache>(true);
    cached.template set<ccl::operation_attr_id::match_id>(
        ccl::string_class(std::to_string(++calls_bound_)));
    run_ = [start, cached] { start(cached).wait(); };
  }

  std::optional<ccl::communicator> comm_;
  std::function<void()> run_;
  const Call* call_ = nullptr;
  int calls_bound_ = 0;
};

}  // namespace
}  // namespace hccl::perf

hccl::perf::MpiBackend* hcclPerfStartMpi() { return new hccl::perf::OneCcl; }
