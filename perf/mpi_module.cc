// Makes a Call with MPI. Its errors end the job, which is MPI's default.
#include <algorithm>
#include <string>
#include <vector>

#include "mpi_job.h"

namespace hccl::perf {
namespace {

// Types that MPI lacks can still be moved, as integers of their size.
MPI_Datatype TypeOf(const Case& c) {
  switch (c.type.id) {
    case hcclInt8:
      return MPI_INT8_T;
    case hcclUint8:
      return MPI_UINT8_T;
    case hcclInt16:
      return MPI_INT16_T;
    case hcclUint16:
      return MPI_UINT16_T;
    case hcclInt32:
      return MPI_INT32_T;
    case hcclUint32:
      return MPI_UINT32_T;
    case hcclInt64:
      return MPI_INT64_T;
    case hcclUint64:
      return MPI_UINT64_T;
    case hcclFloat32:
      return MPI_FLOAT;
    case hcclFloat64:
      return MPI_DOUBLE;
    default:
      if (Reduces(c.collective)) return MPI_DATATYPE_NULL;
      return c.type.size == 2 ? MPI_UINT16_T : MPI_UINT8_T;
  }
}

MPI_Op OpOf(const Case& c) {
  switch (c.op.id) {
    case hcclSum:
      return MPI_SUM;
    case hcclProd:
      return MPI_PROD;
    case hcclMax:
      return MPI_MAX;
    case hcclMin:
      return MPI_MIN;
    case hcclBand:
      return MPI_BAND;
    case hcclBor:
      return MPI_BOR;
    case hcclBxor:
      return MPI_BXOR;
    default:
      return MPI_OP_NULL;
  }
}

std::vector<int> ToInts(const std::vector<size_t>& sizes) { return {sizes.begin(), sizes.end()}; }

class Mpi final : public MpiJob {
 public:
  std::string Version() const override {
    char text[MPI_MAX_LIBRARY_VERSION_STRING] = {};
    int length = 0;
    MPI_Get_library_version(text, &length);
    const std::string version = text;
    return version.substr(0, version.find_first_of(",\n"));
  }
  bool Has(const Case& c) const override {
    return TypeOf(c) != MPI_DATATYPE_NULL && OpOf(c) != MPI_OP_NULL;
  }

  void Prepare(const Call& call) override {
    call_ = &call;
    type_ = TypeOf(call);
    op_ = OpOf(call);
    send_counts_ = ToInts(call.send_layout.counts);
    send_offsets_ = ToInts(call.send_layout.offsets);
    recv_counts_ = ToInts(call.recv_layout.counts);
    recv_offsets_ = ToInts(call.recv_layout.offsets);
  }

  void Run() override {
    const Call& c = *call_;
    const int n = static_cast<int>(c.count);
    const bool in_place = c.in_place && (!HasRoot(c.collective) || rank_ == c.root);
    const void* send = in_place ? MPI_IN_PLACE : c.send;
    MPI_Comm world = MPI_COMM_WORLD;
    switch (c.collective) {
      case Kind::kAllReduce:
        MPI_Allreduce(send, c.recv, n, type_, op_, world);
        break;
      case Kind::kAllGather:
        MPI_Allgather(send, n, type_, c.recv, n, type_, world);
        break;
      case Kind::kReduceScatter:
        MPI_Reduce_scatter_block(send, in_place ? c.send : c.recv, n, type_, op_, world);
        break;
      case Kind::kAllToAll:
        MPI_Alltoall(send, n, type_, c.recv, n, type_, world);
        break;
      case Kind::kAllToAllV:
        MPI_Alltoallv(send, send_counts_.data(), send_offsets_.data(), type_, c.recv,
                      recv_counts_.data(), recv_offsets_.data(), type_, world);
        break;
      case Kind::kBroadcast:
        MPI_Bcast(rank_ == c.root ? c.send : c.recv, n, type_, c.root, world);
        // MPI's broadcast has one buffer, so its caller must make the copy that hccl's makes.
        if (rank_ == c.root && !in_place) std::copy_n(c.send, c.count * c.type.size, c.recv);
        break;
      case Kind::kReduce:
        MPI_Reduce(send, c.recv, n, type_, op_, c.root, world);
        break;
      case Kind::kGather:
        MPI_Gather(send, n, type_, c.recv, n, type_, c.root, world);
        break;
      case Kind::kScatter:
        MPI_Scatter(c.send, n, type_, in_place ? MPI_IN_PLACE : c.recv, n, type_, c.root, world);
        break;
      case Kind::kSendRecv:
        MPI_Sendrecv(c.send, n, type_, (rank_ + 1) % ranks_, 0, c.recv, n, type_,
                     (rank_ + ranks_ - 1) % ranks_, 0, world, MPI_STATUS_IGNORE);
        break;
      case Kind::kBarrier:
        MPI_Barrier(world);
        break;
    }
  }

  // Submit and Wait support only allreduce.
  void Submit() override {
    MPI_Iallreduce(call_->in_place ? MPI_IN_PLACE : call_->send, call_->recv,
                   static_cast<int>(call_->count), type_, op_, MPI_COMM_WORLD, &request_);
  }
  // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): Submit has started it.
  void Wait() override { MPI_Wait(&request_, MPI_STATUS_IGNORE); }

  const std::byte* Result() const override {
    // In place, MPI leaves a rank's block of a reduce-scatter at the start of the buffer.
    const bool at_start = call_->in_place && call_->collective == Kind::kReduceScatter;
    return at_start ? call_->send : call_->recv;
  }

 private:
  const Call* call_ = nullptr;
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
  MPI_Op op_ = MPI_OP_NULL;
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::vector<int> send_counts_, send_offsets_, recv_counts_, recv_offsets_;
};

}  // namespace
}  // namespace hccl::perf

hccl::perf::MpiBackend* hcclPerfStartMpi() { return new hccl::perf::Mpi; }
