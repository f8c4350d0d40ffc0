// hccl's C++20 interface: owners for the handles of hccl.h, and collectives on contiguous ranges
// whose types are deduced and whose sizes are checked. Failures are thrown as hccl::Exception.
// Destructors never throw: to see their errors, call End, Synchronize or Destroy first.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "elements.hpp"
#include "hccl.h"

namespace hccl {
inline namespace v1 {

namespace detail {

// Owns something that belongs to a communicator. It may outlive that, as the library refuses the
// handle of a communicator that is gone.
template <typename Handle, auto kRelease>
class CommResource {
 public:
  CommResource(hcclComm_t comm, Handle handle) : comm_(comm), handle_(handle) {}
  CommResource(CommResource&& other) noexcept
      : comm_(std::exchange(other.comm_, nullptr)), handle_(other.handle_) {}
  CommResource& operator=(CommResource other) noexcept {
    std::swap(comm_, other.comm_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~CommResource() {
    if (comm_) kRelease(comm_, handle_);
  }
  // NOLINTNEXTLINE(google-explicit-constructor): it stands in for the handle in C calls.
  operator Handle() const noexcept { return handle_; }

 private:
  hcclComm_t comm_;
  Handle handle_;
};

inline void DestroyOp(hcclComm_t comm, hcclRedOp_t op) { hcclRedOpDestroy(op, comm); }

inline void RequireSize(const char* what, size_t size, size_t needed) {
  if (size == needed) return;
  throw Exception(hcclInvalidArgument, std::string(what) + " has " + std::to_string(size) +
                                           " elements, but needs " + std::to_string(needed));
}

}  // namespace detail

// Calls that were captured from a stream. It must not outlive their buffers while it is launched or
// armed, so declare it after them.
class Graph {
 public:
  Graph() = default;
  // Takes ownership of `graph`.
  explicit Graph(hcclGraph_t graph) : graph_(graph) {}

  hcclGraph_t get() const noexcept { return graph_.get(); }
  void Launch(hcclStream_t stream = {}) const { Check(hcclGraphLaunch(get(), stream)); }
  // Use the two words through std::atomic_ref from now on.
  void Arm(const uint64_t& trigger, uint64_t& done) const {
    Check(hcclGraphArm(get(), &trigger, &done));
  }
  void Arm(const uint64_t&& trigger, uint64_t& done) const = delete;
  // As "text", "json" or "dot".
  std::string Describe(const char* format = "text") const {
    const char* text = nullptr;
    Check(hcclGraphDescribe(get(), format, &text));
    return text;
  }
  void Destroy() { Check(hcclGraphDestroy(graph_.release())); }

 private:
  std::unique_ptr<hcclGraph, detail::Freer<hcclGraphDestroy>> graph_;
};

// Its destructor waits for pending work, so declare a stream after the buffers that it uses.
class Stream {
 public:
  Stream() {
    hcclStream_t stream = nullptr;
    Check(hcclStreamCreate(&stream));
    stream_.reset(stream);
  }
  // NOLINTNEXTLINE(google-explicit-constructor): it stands in for the handle in C calls.
  operator hcclStream_t() const noexcept { return stream_.get(); }

  void Synchronize() const { Check(hcclStreamSynchronize(*this)); }
  // Whether all its work is done.
  bool Query() const {
    const hcclResult_t result = hcclStreamQuery(*this);
    if (result != hcclInProgress) Check(result);
    return result == hcclSuccess;
  }

  void WaitValue(const uint64_t& word, uint64_t value) const {
    Check(hcclStreamWaitValue(*this, &word, value));
  }
  void WaitValue(const uint64_t&& word, uint64_t value) const = delete;
  void WriteValue(uint64_t& word, uint64_t value) const {
    Check(hcclStreamWriteValue(*this, &word, value));
  }

  // The graph of the calls that `record` makes on this stream.
  Graph Capture(std::invocable auto&& record) const {
    hcclGraph_t graph = nullptr;
    Check(hcclStreamBeginCapture(*this));
    try {
      record();
    } catch (...) {
      hcclStreamEndCapture(*this, &graph);
      hcclGraphDestroy(graph);
      throw;
    }
    Check(hcclStreamEndCapture(*this, &graph));
    return Graph(graph);
  }

 private:
  std::unique_ptr<hcclStream, detail::Freer<hcclStreamDestroy>> stream_;
};

// This thread's calls from here to End, or to the end of the scope, are submitted together. If
// an exception ends the scope, none is, since their buffers may be gone.
class [[nodiscard]] Group {
 public:
  Group() { Check(hcclGroupStart()); }
  Group(Group&& other) noexcept
      : open_(std::exchange(other.open_, false)), exceptions_(other.exceptions_) {}
  ~Group() {
    if (!open_) return;
    // A group with a refused call submits nothing.
    if (std::uncaught_exceptions() > exceptions_) hcclBarrier(nullptr, nullptr);
    hcclGroupEnd();
  }

  void End() {
    if (std::exchange(open_, false)) Check(hcclGroupEnd());
  }
  // Ends the outermost group without running its calls, and gives their predicted microseconds.
  float SimulateEnd() {
    if (!std::exchange(open_, false)) throw Exception(hcclInvalidUsage, "the group has ended");
    hcclSimInfo_t info = HCCL_SIM_INFO_INITIALIZER;
    Check(hcclGroupSimulateEnd(&info));
    return info.estimatedTime;
  }

 private:
  bool open_ = true;
  int exceptions_ = std::uncaught_exceptions();
};

using Registration = detail::CommResource<void*, hcclCommDeregister>;
using Window = detail::CommResource<hcclWindow_t, hcclCommWindowDeregister>;
// Converts to the hcclRedOp_t that the reducing collectives take.
using PreMulSum = detail::CommResource<hcclRedOp_t, detail::DestroyOp>;

inline hcclUniqueId GetUniqueId() {
  hcclUniqueId id;
  Check(hcclGetUniqueId(&id));
  return id;
}

// Options for one collective, as in hcclCollConfig_t. All ranks give the same.
struct CollConfig {
  const char* algorithm = nullptr;
  hcclWire_t wire = hcclWireExact;
  const char* wire_tier = nullptr;
};

// A communicator. Without a stream, its calls block. They are in place by the rules of hccl.h. A
// range that only the root uses may be empty on the other ranks.
class Comm {
 public:
  Comm() = default;
  // Takes ownership of `comm`, which may be null.
  explicit Comm(hcclComm_t comm) : comm_(comm) {
    if (!comm) return;
    Check(hcclCommUserRank(comm, &rank_));
    Check(hcclCommCount(comm, &size_));
  }
  Comm(int ranks, const hcclUniqueId& id, int rank, hcclConfig_t config = HCCL_CONFIG_INITIALIZER) {
    hcclComm_t comm = nullptr;
    Check(hcclCommInitRankConfig(&comm, ranks, id, rank, &config));
    *this = Comm(comm);
  }
  static Comm FromEnv() {
    hcclComm_t comm = nullptr;
    Check(hcclCommInitFromEnv(&comm));
    return Comm(comm);
  }

  hcclComm_t get() const noexcept { return comm_.get(); }
  explicit operator bool() const noexcept { return get() != nullptr; }
  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }

  // HCCL_SPLIT_NOCOLOR gives an empty Comm.
  Comm Split(int color, int key = 0, hcclConfig_t* config = nullptr) const {
    hcclComm_t part = nullptr;
    Check(hcclCommSplit(Live(), color, key, &part, config));
    return Comm(part);
  }
  std::vector<int> FailedRanks() const {
    int count = size_;
    std::vector<int> ranks(Ranks());
    Check(hcclCommGetFailedRanks(Live(), ranks.data(), &count));
    ranks.resize(static_cast<size_t>(count));
    return ranks;
  }
  Comm Shrink(std::vector<int> excluded, int flags = HCCL_SHRINK_DEFAULT,
              hcclConfig_t* config = nullptr) const {
    hcclComm_t next = nullptr;
    Check(hcclCommShrink(Live(), excluded.data(), static_cast<int>(excluded.size()), &next, config,
                         flags));
    return Comm(next);
  }
  Comm Recover(hcclConfig_t* config = nullptr) const {
    hcclComm_t next = nullptr;
    Check(hcclCommRecover(Live(), &next, config));
    return Comm(next);
  }
  hcclUniqueId GetUniqueId() const {
    hcclUniqueId id;
    Check(hcclCommGetUniqueId(Live(), &id));
    return id;
  }
  // One rank passes the id. Newcomers construct a Comm from it.
  Comm Grow(int ranks, const hcclUniqueId* id = nullptr, hcclConfig_t* config = nullptr) const {
    hcclComm_t next = nullptr;
    Check(hcclCommGrow(Live(), ranks, id, -1, &next, config));
    return Comm(next);
  }
  hcclCounters_t Counters(int peer = HCCL_ALL_PEERS) const {
    hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
    Check(hcclCommGetCounters(Live(), peer, &counters));
    return counters;
  }
  void Destroy() {
    if (comm_) Check(hcclCommDestroy(comm_.release()));
  }
  // Any thread may call this. Pending and later calls fail with hcclAborted.
  void Abort() const noexcept {
    if (comm_) hcclCommAbort(get());
  }
  hcclResult_t AsyncError() const {
    hcclResult_t error = hcclSuccess;
    Check(hcclCommGetAsyncError(Live(), &error));
    return error;
  }

  [[nodiscard]] Registration Register(Output auto&& memory) const {
    void* handle = nullptr;
    Check(hcclCommRegister(Live(), Data(memory), Size(memory) * sizeof(*Data(memory)), &handle));
    return {get(), handle};
  }
  template <Element T>
  [[nodiscard]] PreMulSum MakePreMulSum(T scalar) const {
    hcclRedOp_t op = hcclSum;
    Check(hcclRedOpCreatePreMulSum(&op, &scalar, DataTypeOf<T>::value, hcclScalarHostImmediate,
                                   Live()));
    return {get(), op};
  }

  template <Input In, OutputFor<In> Out>
  void AllReduce(In&& in, Out&& out, hcclRedOp_t op = hcclSum, hcclStream_t stream = {},
                 const CollConfig& config = {}) const {
    detail::RequireSize("allreduce's output", Size(out), Size(in));
    Call<hcclAllReduce, hcclAllReduceConfig>(config, Data(in), Data(out), Size(in), kType<In>, op,
                                             Live(), stream);
  }
  void AllReduce(Output auto&& values, hcclRedOp_t op = hcclSum, hcclStream_t stream = {},
                 const CollConfig& config = {}) const {
    AllReduce(values, values, op, stream, config);
  }
  template <Input In, OutputFor<In> Out>
  void Reduce(In&& in, Out&& out, hcclRedOp_t op, int root, hcclStream_t stream = {},
              const CollConfig& config = {}) const {
    if (rank_ == root) detail::RequireSize("reduce's output", Size(out), Size(in));
    Call<hcclReduce, hcclReduceConfig>(config, Data(in), Data(out), Size(in), kType<In>, op, root,
                                       Live(), stream);
  }
  template <Input In, OutputFor<In> Out>
  void ReduceScatter(In&& in, Out&& out, hcclRedOp_t op = hcclSum, hcclStream_t stream = {},
                     const CollConfig& config = {}) const {
    detail::RequireSize("reducescatter's input", Size(in), Size(out) * Ranks());
    Call<hcclReduceScatter, hcclReduceScatterConfig>(config, Data(in), Data(out), Size(out),
                                                     kType<In>, op, Live(), stream);
  }
  template <Input In, OutputFor<In> Out>
  void Broadcast(In&& in, Out&& out, int root, hcclStream_t stream = {},
                 const CollConfig& config = {}) const {
    if (rank_ == root) detail::RequireSize("broadcast's input", Size(in), Size(out));
    Call<hcclBroadcast, hcclBroadcastConfig>(config, Data(in), Data(out), Size(out), kType<In>,
                                             root, Live(), stream);
  }
  void Broadcast(Output auto&& values, int root, hcclStream_t stream = {},
                 const CollConfig& config = {}) const {
    Broadcast(values, values, root, stream, config);
  }
  template <Input In, OutputFor<In> Out>
  void AllGather(In&& in, Out&& out, hcclStream_t stream = {},
                 const CollConfig& config = {}) const {
    detail::RequireSize("allgather's output", Size(out), Size(in) * Ranks());
    Call<hcclAllGather, hcclAllGatherConfig>(config, Data(in), Data(out), Size(in), kType<In>,
                                             Live(), stream);
  }
  template <Input In, OutputFor<In> Out>
  void Gather(In&& in, Out&& out, int root, hcclStream_t stream = {},
              const CollConfig& config = {}) const {
    if (rank_ == root) detail::RequireSize("gather's output", Size(out), Size(in) * Ranks());
    Call<hcclGather, hcclGatherConfig>(config, Data(in), Data(out), Size(in), kType<In>, root,
                                       Live(), stream);
  }
  template <Input In, OutputFor<In> Out>
  void Scatter(In&& in, Out&& out, int root, hcclStream_t stream = {},
               const CollConfig& config = {}) const {
    if (rank_ == root) detail::RequireSize("scatter's input", Size(in), Size(out) * Ranks());
    Call<hcclScatter, hcclScatterConfig>(config, Data(in), Data(out), Size(out), kType<In>, root,
                                         Live(), stream);
  }
  template <Input In, OutputFor<In> Out>
  void AlltoAll(In&& in, Out&& out, hcclStream_t stream = {}, const CollConfig& config = {}) const {
    if (Size(in) % Ranks() != 0) {
      throw Exception(hcclInvalidArgument, "alltoall's " + std::to_string(Size(in)) +
                                               " elements do not divide among " +
                                               std::to_string(size_) + " ranks");
    }
    detail::RequireSize("alltoall's output", Size(out), Size(in));
    Call<hcclAlltoAll, hcclAlltoAllConfig>(config, Data(in), Data(out), Size(in) / Ranks(),
                                           kType<In>, Live(), stream);
  }
  // Counts and offsets are in elements, one for each rank.
  using Sizes = std::span<const size_t>;
  template <Input In, OutputFor<In> Out>
  void AlltoAllv(In&& in, Sizes in_counts, Sizes in_offsets, Out&& out, Sizes out_counts,
                 Sizes out_offsets, hcclStream_t stream = {}, const CollConfig& config = {}) const {
    RequireBlocksFit("input", Size(in), in_counts, in_offsets);
    RequireBlocksFit("output", Size(out), out_counts, out_offsets);
    Call<hcclAlltoAllv, hcclAlltoAllvConfig>(config, Data(in), in_counts.data(), in_offsets.data(),
                                             Data(out), out_counts.data(), out_offsets.data(),
                                             kType<In>, Live(), stream);
  }
  // The counts are read, and `out_counts` is written, when it runs. Blocks are packed on both
  // sides.
  template <Input In, OutputFor<In> Out>
  void AlltoAllvDynamic(In&& in, OutputFor<std::span<size_t>> auto&& in_counts, Out&& out,
                        std::span<size_t> out_counts, hcclStream_t stream = {},
                        const CollConfig& config = {}) const {
    detail::RequireSize("alltoallv's list of counts", Size(in_counts), Ranks());
    detail::RequireSize("alltoallv's list of counts", out_counts.size(), Ranks());
    Call<hcclAlltoAllvDynamic, hcclAlltoAllvDynamicConfig>(
        config, Data(in), Size(in), Data(in_counts), nullptr, Data(out), Size(out),
        out_counts.data(), kType<In>, Live(), stream);
  }

  void Barrier(hcclStream_t stream = {}) const { Check(hcclBarrier(Live(), stream)); }
  template <Input In>
  void Send(In&& in, int peer, hcclStream_t stream = {}) const {
    Check(hcclSend(Data(in), Size(in), kType<In>, peer, Live(), stream));
  }
  template <Output Out>
  void Recv(Out&& out, int peer, hcclStream_t stream = {}) const {
    Check(hcclRecv(Data(out), Size(out), kType<Out>, peer, Live(), stream));
  }
  template <Input In>
  void SendTagged(In&& in, int peer, int tag, hcclStream_t stream = {}) const {
    Check(hcclSendTagged(Data(in), Size(in), kType<In>, peer, tag, Live(), stream));
  }
  template <Output Out>
  void RecvTagged(Out&& out, int peer, int tag, int* source = nullptr,
                  hcclStream_t stream = {}) const {
    Check(hcclRecvTagged(Data(out), Size(out), kType<Out>, peer, tag, source, Live(), stream));
  }

  // All ranks call it. Offsets in a window are in bytes.
  [[nodiscard]] Window RegisterWindow(Output auto&& memory) const {
    hcclWindow_t window = nullptr;
    Check(hcclCommWindowRegister(Live(), Data(memory), Size(memory) * sizeof(*Data(memory)),
                                 &window, HCCL_WIN_DEFAULT));
    return {get(), window};
  }
  template <Input In>
  void Put(In&& in, int peer, hcclWindow_t window, size_t offset, hcclStream_t stream = {}) const {
    Check(hcclPut(Data(in), Size(in), kType<In>, peer, window, offset, Live(), stream));
  }
  template <Output Out>
  void Get(Out&& out, int peer, hcclWindow_t window, size_t offset,
           hcclStream_t stream = {}) const {
    Check(hcclGet(Data(out), Size(out), kType<Out>, peer, window, offset, Live(), stream));
  }
  template <Input In>
  void PutSignal(In&& in, int peer, hcclWindow_t window, size_t offset, int signal = 0,
                 hcclStream_t stream = {}) const {
    Check(hcclPutSignal(Data(in), Size(in), kType<In>, peer, window, offset, signal, 0, 0, Live(),
                        stream));
  }
  void Signal(int peer, int signal = 0, hcclStream_t stream = {}) const {
    Check(hcclSignal(peer, signal, 0, 0, Live(), stream));
  }
  void WaitSignal(int peer, int signal = 0, int count = 1, hcclStream_t stream = {}) const {
    const hcclWaitSignalDesc_t wait = {count, peer, signal, 0};
    Check(hcclWaitSignal(1, &wait, Live(), stream));
  }
  void Flush(int peer = HCCL_ALL_PEERS, hcclStream_t stream = {}) const {
    Check(hcclFlush(peer, Live(), stream));
  }

 private:
  template <typename R>
  static constexpr hcclDataType_t kType = DataTypeOf<std::ranges::range_value_t<R>>::value;
  static auto* Data(auto& range) { return std::ranges::data(range); }
  static size_t Size(auto& range) { return std::ranges::size(range); }

  // A call without options stays the plain call, which is the one that profilers interpose.
  template <auto kPlain, auto kWithConfig>
  static void Call(const CollConfig& config, auto... arguments) {
    if (!config.algorithm && config.wire == hcclWireExact && !config.wire_tier) {
      return Check(kPlain(arguments...));
    }
    hcclCollConfig_t given = HCCL_COLLCONFIG_INITIALIZER;
    given.algorithm = config.algorithm;
    given.wire = config.wire;
    given.wireTier = config.wire_tier;
    Check(kWithConfig(arguments..., &given));
  }

  hcclComm_t Live() const {
    if (hcclComm_t comm = get()) return comm;
    throw Exception(hcclInvalidUsage, "the communicator is empty, moved or destroyed");
  }
  size_t Ranks() const {
    Live();
    return static_cast<size_t>(size_);
  }

  void RequireBlocksFit(const char* side, size_t size, Sizes counts, Sizes offsets) const {
    detail::RequireSize("alltoallv's list of counts", counts.size(), Ranks());
    detail::RequireSize("alltoallv's list of offsets", offsets.size(), Ranks());
    for (size_t peer = 0; peer < counts.size(); ++peer) {
      if (counts[peer] == 0 || (counts[peer] <= size && offsets[peer] <= size - counts[peer])) {
        continue;
      }
      throw Exception(hcclInvalidArgument, "alltoallv's block for rank " + std::to_string(peer) +
                                               " ends past the " + std::to_string(size) +
                                               " elements of its " + side);
    }
  }

  std::unique_ptr<hcclComm, detail::Freer<hcclCommDestroy>> comm_;
  int rank_ = -1;
  int size_ = 0;
};

}  // namespace v1
}  // namespace hccl
