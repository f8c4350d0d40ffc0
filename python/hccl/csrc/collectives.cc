#include "collectives.h"

#include <ATen/MemoryOverlap.h>

#include <unordered_set>

#include "error.h"
#include "types.h"

// Programs look for profiler events under the name of the backend that they asked for.
#define HCCL_TITLE(name) (like_gloo_ ? "gloo:" name : "hccl:" name)

namespace hccl::pytorch {
namespace {

using c10d::OpType;

void CheckSameType(const at::Tensor& a, const at::Tensor& b) {
  HCCL_REQUIRE(a.scalar_type() == b.scalar_type(), "the tensors must have one type, but there are ",
               a.scalar_type(), " and ", b.scalar_type());
}

void CheckPairs(size_t outputs, size_t inputs) {
  HCCL_REQUIRE(outputs == inputs && inputs > 0, "each input needs an output, but there are ",
               inputs, " inputs and ", outputs, " outputs");
}

bool HaveOneLength(at::TensorList tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [&](const at::Tensor& each) { return each.numel() == tensors[0].numel(); });
}

Round Join(std::vector<Round> calls) {
  if (calls.size() == 1) return std::move(calls[0]);
  return [calls = std::move(calls)](hcclComm_t comm, hcclStream_t stream) {
    return Together([&] {
      for (const Round& call : calls) call(comm, stream);
    });
  };
}

struct Span {
  Span(const void* address, size_t bytes)
      : begin(reinterpret_cast<intptr_t>(address)), end(begin + bytes) {}
  bool Overlaps(const Span& other) const { return begin < other.end && other.begin < end; }

  intptr_t begin;
  intptr_t end;
};

// The library takes overlapping buffers only where the input starts at byte `in_place` of the
// output. Any other input that overlaps it is copied.
void* InputBeside(Buffers& buffers, const at::Tensor& input, Span output,
                  std::optional<intptr_t> in_place) {
  void* address = buffers.Input(input);
  const Span span(address, input.nbytes());
  const bool usable = !span.Overlaps(output) || span.begin - output.begin == in_place;
  return usable ? address : buffers.CopyOfInput(input);
}

Round BroadcastCall(const void* from, void* into, const Payload& element, int64_t length,
                    int root) {
  return [=](hcclComm_t comm, hcclStream_t stream) {
    return element.Submit<hcclBroadcast, hcclBroadcastConfig>(from, into, element.Count(length),
                                                              element.type, root, comm, stream);
  };
}

Round ReduceCall(const void* from, void* into, const at::Tensor& like, const c10d::ReduceOp& op,
                 int root) {
  return [=, element = Payload(like, op), length = like.numel(), reduction = Reduction(op, like)](
             hcclComm_t comm, hcclStream_t stream) {
    return reduction.With(comm, [&](hcclRedOp_t how) {
      return element.Submit<hcclReduce, hcclReduceConfig>(from, into, element.Count(length),
                                                          element.type, how, root, comm, stream);
    });
  };
}

Round AllGatherCall(Buffers& buffers, at::TensorList outputs, const at::Tensor& input,
                    const Payload& element, int rank, int ranks) {
  void* into = buffers.Output(outputs);
  void* from = InputBeside(buffers, input, {into, ranks * input.nbytes()}, rank * input.nbytes());
  return [=, length = input.numel()](hcclComm_t comm, hcclStream_t stream) {
    return element.Submit<hcclAllGather, hcclAllGatherConfig>(from, into, element.Count(length),
                                                              element.type, comm, stream);
  };
}

// The addresses of an input with a block for each rank, and of an output of one block. They may
// overlap only where the output is the rank's own block.
std::pair<void*, void*> BlocksAndOwn(Buffers& buffers, at::TensorList inputs,
                                     const at::Tensor& output, int rank, int ranks) {
  void* into = buffers.Output(output);
  void* from = buffers.Input(inputs);
  const Span written(into, output.nbytes());
  const Span read(from, ranks * output.nbytes());
  if (written.Overlaps(read) && written.begin != intptr_t(read.begin + rank * output.nbytes())) {
    from = buffers.CopyOfInput(inputs);
  }
  return {from, into};
}

Round ReduceScatterCall(Buffers& buffers, const at::Tensor& output, at::TensorList inputs,
                        const c10d::ReduceOp& op, int rank, int ranks) {
  return [addresses = BlocksAndOwn(buffers, inputs, output, rank, ranks),
          element = Payload(output, op), length = output.numel(),
          reduction = Reduction(op, output)](hcclComm_t comm, hcclStream_t stream) {
    return reduction.With(comm, [&](hcclRedOp_t how) {
      return element.Submit<hcclReduceScatter, hcclReduceScatterConfig>(
          addresses.first, addresses.second, element.Count(length), element.type, how, comm,
          stream);
    });
  };
}

// One side of hcclAlltoAllv.
struct Blocks {
  void* base = nullptr;
  std::vector<size_t> counts;
  std::vector<size_t> offsets;
};

Blocks SplitRows(void* base, const at::Tensor& tensor, const Element& element,
                 at::IntArrayRef splits, int ranks) {
  HCCL_REQUIRE(tensor.dim() > 0, "all_to_all_single cannot split a tensor of no dimensions");
  const int64_t rows = tensor.size(0);
  if (splits.empty()) {
    HCCL_REQUIRE(rows % ranks == 0, rows, " rows cannot be shared equally by ", ranks,
                 " ranks; give split sizes");
  } else {
    const auto possible = [&](int64_t split) { return split >= 0 && split <= rows; };
    HCCL_REQUIRE(
        std::ssize(splits) == ranks && std::all_of(splits.begin(), splits.end(), possible) &&
            c10::sum_integers(splits) == rows,
        "the split sizes ", splits, " do not share ", rows, " rows among ", ranks, " ranks");
  }
  const size_t row = rows > 0 ? element.Count(tensor.numel() / rows) : 0;
  Blocks blocks = {base};
  for (size_t peer = 0, offset = 0; peer < size_t(ranks); ++peer) {
    blocks.counts.push_back(row * (splits.empty() ? rows / ranks : splits[peer]));
    blocks.offsets.push_back(offset);
    offset += blocks.counts.back();
  }
  return blocks;
}

Blocks BackToBack(void* base, at::TensorList tensors, const Element& element) {
  Blocks blocks = {base};
  for (size_t offset = 0; const at::Tensor& tensor : tensors) {
    blocks.counts.push_back(element.Count(tensor.numel()));
    blocks.offsets.push_back(offset);
    offset += blocks.counts.back();
  }
  return blocks;
}

// Counts offsets from the lowest address, so that separate tensors need no copy.
template <typename AddressOf>
Blocks Locate(at::TensorList tensors, const Element& element, const AddressOf& address_of) {
  const size_t unit = tensors[0].itemsize() / element.parts;
  Blocks blocks;
  std::vector<void*> addresses;
  for (const at::Tensor& tensor : tensors) {
    addresses.push_back(address_of(tensor));
    blocks.counts.push_back(element.Count(tensor.numel()));
    if (tensor.numel() > 0 && (!blocks.base || std::less()(addresses.back(), blocks.base))) {
      blocks.base = addresses.back();
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const size_t distance =
        blocks.counts[i] > 0 ? Span(addresses[i], 0).begin - Span(blocks.base, 0).begin : 0;
    HCCL_REQUIRE(distance % unit == 0, "a tensor is not aligned to its type; clone() it first");
    blocks.offsets.push_back(distance / unit);
  }
  return blocks;
}

Round AllToAllCall(Blocks from, Blocks into, const Payload& element) {
  return [from = std::move(from), into = std::move(into), element](hcclComm_t comm,
                                                                   hcclStream_t stream) {
    return element.Submit<hcclAlltoAllv, hcclAlltoAllvConfig>(
        from.base, from.counts.data(), from.offsets.data(), into.base, into.counts.data(),
        into.offsets.data(), element.type, comm, stream);
  };
}

}  // namespace

void Collectives::CheckRank(int64_t rank, const char* role) const {
  HCCL_REQUIRE(rank >= 0 && rank < ranks_, "the ", role, " is ", rank,
               ", but the group's ranks are 0 to ", ranks_ - 1);
}

void Collectives::CheckList(const Tensors& list, const at::Tensor& mine) const {
  HCCL_REQUIRE(std::ssize(list) == ranks_, "a list needs a tensor for each of the ", ranks_,
               " ranks, but has ", list.size());
  for (const at::Tensor& tensor : list) CheckSameType(tensor, mine);
  HCCL_REQUIRE(list[rank_].numel() == mine.numel(), "rank ", rank_, " has ", mine.numel(),
               " elements, but its place in the list has ", list[rank_].numel());
}

void Collectives::CheckBlocks(at::TensorList whole, const at::Tensor& block) const {
  if (whole.size() != 1) {
    CheckList(whole.vec(), block);
    HCCL_REQUIRE(HaveOneLength(whole), "the list's tensors must have the same size");
    return;
  }
  CheckSameType(whole[0], block);
  HCCL_REQUIRE(whole[0].numel() == ranks_ * block.numel(), ranks_, " ranks with ", block.numel(),
               " elements each need a tensor of ", ranks_ * block.numel(), ", not of ",
               whole[0].numel());
}

Operation Collectives::Broadcast(const at::Tensor& tensor, int64_t root) const {
  CheckRank(root, "root");
  Operation operation(OpType::BROADCAST, HCCL_TITLE("broadcast"), {tensor});
  Buffers& buffers = operation.buffers;
  const Payload element = Moved(tensor);
  // With a wire format, the root gets the quantized values too.
  void* data = rank_ != root  ? buffers.Output(tensor)
               : element.wire ? buffers.InputAndOutput(tensor)
                              : buffers.Input(tensor);
  operation.rounds = {BroadcastCall(data, data, element, tensor.numel(), root)};
  operation.results = {tensor};
  return operation;
}

Operation Collectives::Reduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                              int64_t root) const {
  CheckRank(root, "root");
  Operation operation(OpType::REDUCE, HCCL_TITLE("reduce"), {tensor});
  Buffers& buffers = operation.buffers;
  void* data = rank_ == root ? buffers.InputAndOutput(tensor) : buffers.Input(tensor);
  operation.rounds = {ReduceCall(data, data, tensor, op, root)};
  operation.results = {tensor};
  return operation;
}

Operation Collectives::AllReduce(const Tensors& tensors, const c10d::ReduceOp& op) const {
  HCCL_REQUIRE(!tensors.empty(), "all_reduce needs at least one tensor");
  Operation operation(OpType::ALLREDUCE, HCCL_TITLE("all_reduce"), tensors);
  std::vector<Round> calls;
  for (const at::Tensor& tensor : tensors) {
    // Tied weights would otherwise be summed twice.
    const bool tied = std::any_of(tensors.data(), &tensor, [&](const at::Tensor& earlier) {
      return earlier.is_alias_of(tensor) &&
             at::get_overlap_status(earlier, tensor) != at::MemOverlapStatus::No;
    });
    Buffers& buffers = operation.buffers;
    calls.push_back([data = tied ? buffers.Stage(tensor) : buffers.InputAndOutput(tensor),
                     element = Payload(tensor, op), length = tensor.numel(),
                     reduction = Reduction(op, tensor)](hcclComm_t comm, hcclStream_t stream) {
      return reduction.With(comm, [&](hcclRedOp_t how) {
        return element.Submit<hcclAllReduce, hcclAllReduceConfig>(data, data, element.Count(length),
                                                                  element.type, how, comm, stream);
      });
    });
  }
  operation.rounds.push_back(Join(std::move(calls)));
  operation.results = tensors;
  return operation;
}

Operation Collectives::AllGatherFlat(const Tensors& outputs, const Tensors& inputs) const {
  CheckPairs(outputs.size(), inputs.size());
  Operation operation(OpType::_ALLGATHER_BASE, HCCL_TITLE("all_gather"), inputs);
  std::vector<Round> calls;
  for (size_t i = 0; i < inputs.size(); ++i) {
    CheckBlocks(outputs[i], inputs[i]);
    calls.push_back(
        AllGatherCall(operation.buffers, outputs[i], inputs[i], Moved(inputs[i]), rank_, ranks_));
  }
  operation.rounds.push_back(Join(std::move(calls)));
  operation.results = outputs;
  return operation;
}

Operation Collectives::ReduceScatterFlat(const Tensors& outputs, const Tensors& inputs,
                                         const c10d::ReduceOp& op) const {
  CheckPairs(outputs.size(), inputs.size());
  Operation operation(OpType::_REDUCE_SCATTER_BASE, HCCL_TITLE("reduce_scatter"), inputs);
  std::vector<Round> calls;
  for (size_t i = 0; i < inputs.size(); ++i) {
    CheckBlocks(inputs[i], outputs[i]);
    calls.push_back(ReduceScatterCall(operation.buffers, outputs[i], inputs[i], op, rank_, ranks_));
  }
  operation.rounds.push_back(Join(std::move(calls)));
  operation.results = outputs;
  return operation;
}

Operation Collectives::AllGather(const std::vector<Tensors>& lists, const Tensors& inputs) const {
  CheckPairs(lists.size(), inputs.size());
  Operation operation(OpType::ALLGATHER, HCCL_TITLE("all_gather"), inputs);
  Buffers& buffers = operation.buffers;
  std::vector<Round> calls;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensors& list = lists[i];
    CheckList(list, inputs[i]);
    operation.results.insert(operation.results.end(), list.begin(), list.end());
    if (HaveOneLength(list)) {
      calls.push_back(AllGatherCall(buffers, list, inputs[i], Moved(inputs[i]), rank_, ranks_));
      continue;
    }
    void* from = buffers.CopyOfInput(inputs[i]);
    for (int root = 0; root < ranks_; ++root) {
      void* into = buffers.Output(list[root]);
      calls.push_back(BroadcastCall(root == rank_ ? from : into, into, Moved(list[root]),
                                    list[root].numel(), root));
    }
  }
  operation.rounds.push_back(Join(std::move(calls)));
  return operation;
}

Operation Collectives::ReduceScatter(const at::Tensor& output, const Tensors& list,
                                     const c10d::ReduceOp& op) const {
  CheckList(list, output);
  Operation operation(OpType::REDUCE_SCATTER, HCCL_TITLE("reduce_scatter"), list);
  Buffers& buffers = operation.buffers;
  std::vector<Round> calls;
  if (HaveOneLength(list)) {
    calls.push_back(ReduceScatterCall(buffers, output, list, op, rank_, ranks_));
  } else {
    void* into = buffers.Output(output);
    for (int root = 0; root < ranks_; ++root) {
      void* from = InputBeside(buffers, list[root], {into, output.nbytes()}, std::nullopt);
      calls.push_back(ReduceCall(from, root == rank_ ? into : nullptr, list[root], op, root));
    }
  }
  operation.rounds.push_back(Join(std::move(calls)));
  operation.results = {output};
  return operation;
}

Operation Collectives::Gather(const Tensors& outputs, const at::Tensor& input, int64_t root) const {
  CheckRank(root, "root");
  Operation operation(OpType::GATHER, HCCL_TITLE("gather"), {input});
  void* into = nullptr;
  if (rank_ == root) {
    CheckBlocks(outputs, input);
    into = operation.buffers.Output(outputs);
    operation.results = outputs;
  }
  const Span written(into, into != nullptr ? ranks_ * input.nbytes() : 0);
  void* from = InputBeside(operation.buffers, input, written, rank_ * input.nbytes());
  operation.rounds = {
      [=, element = Moved(input), length = input.numel()](hcclComm_t comm, hcclStream_t stream) {
        return element.Submit<hcclGather, hcclGatherConfig>(from, into, element.Count(length),
                                                            element.type, root, comm, stream);
      }};
  return operation;
}

Operation Collectives::Scatter(const at::Tensor& output, const Tensors& inputs,
                               int64_t root) const {
  CheckRank(root, "root");
  Operation operation(OpType::SCATTER, HCCL_TITLE("scatter"),
                      rank_ == root ? inputs : Tensors{output});
  if (rank_ == root) CheckBlocks(inputs, output);
  const std::pair<void*, void*> addresses =
      rank_ == root ? BlocksAndOwn(operation.buffers, inputs, output, rank_, ranks_)
                    : std::pair<void*, void*>(nullptr, operation.buffers.Output(output));
  operation.rounds = {[=, element = Moved(output), length = output.numel()](hcclComm_t comm,
                                                                            hcclStream_t stream) {
    return element.Submit<hcclScatter, hcclScatterConfig>(
        addresses.first, addresses.second, element.Count(length), element.type, root, comm, stream);
  }};
  operation.results = {output};
  return operation;
}

Operation Collectives::AllToAll(const Tensors& outputs, const Tensors& inputs) const {
  HCCL_REQUIRE(std::ssize(inputs) == ranks_ && std::ssize(outputs) == ranks_,
               "all_to_all needs an input and an output for each of the ", ranks_,
               " ranks, but has ", inputs.size(), " and ", outputs.size());
  CheckList(inputs, outputs[rank_]);
  CheckList(outputs, inputs[rank_]);
  Operation operation(OpType::ALLTOALL, HCCL_TITLE("all_to_all"), inputs);
  operation.results = outputs;
  const Payload element = Moved(inputs[0]);
  // A GPU's addresses between two allocations belong to nothing, so there the lists are packed.
  if (inputs[0].is_cuda()) {
    Blocks into = BackToBack(operation.buffers.Output(outputs), outputs, element);
    Blocks from = BackToBack(operation.buffers.CopyOfInput(inputs), inputs, element);
    operation.rounds = {AllToAllCall(std::move(from), std::move(into), element)};
    return operation;
  }
  std::unordered_set<const void*> written;
  Blocks into = Locate(outputs, element, [&](const at::Tensor& tensor) {
    void* address = operation.buffers.Output(tensor);
    written.insert(tensor.storage().data());
    return address;
  });
  Blocks from = Locate(inputs, element, [&](const at::Tensor& tensor) {
    void* address = operation.buffers.Input(tensor);
    return written.contains(tensor.storage().data()) ? operation.buffers.CopyOfInput(tensor)
                                                     : address;
  });
  operation.rounds = {AllToAllCall(std::move(from), std::move(into), element)};
  return operation;
}

// It always uses hcclAlltoAllv, because a rank that gives no split sizes cannot know whether its
// peers do.
Operation Collectives::AllToAllFlat(const at::Tensor& output, const at::Tensor& input,
                                    at::IntArrayRef output_splits,
                                    at::IntArrayRef input_splits) const {
  CheckSameType(output, input);
  Operation operation(OpType::ALLTOALL_BASE, HCCL_TITLE("all_to_all"), {input});
  void* into = operation.buffers.Output(output);
  void* from = InputBeside(operation.buffers, input, {into, output.nbytes()}, std::nullopt);
  const Payload element = Moved(input);
  operation.rounds.push_back(AllToAllCall(SplitRows(from, input, element, input_splits, ranks_),
                                          SplitRows(into, output, element, output_splits, ranks_),
                                          element));
  operation.results = {output};
  return operation;
}

Operation Collectives::Barrier() const {
  Operation operation(OpType::BARRIER, HCCL_TITLE("barrier"), {});
  operation.rounds = {hcclBarrier};
  return operation;
}

Operation Collectives::Send(const at::Tensor& tensor, int peer, int tag) const {
  Operation operation(OpType::SEND, HCCL_TITLE("send"), {tensor});
  operation.peer = peer;
  operation.tag = tag;
  operation.rounds = {[=, from = operation.buffers.Input(tensor), element = Sent(tensor),
                       length = tensor.numel()](hcclComm_t comm, hcclStream_t stream) {
    return hcclSendTagged(from, element.Count(length), element.type, peer, tag, comm, stream);
  }};
  return operation;
}

Operation Collectives::Receive(const at::Tensor& tensor, std::optional<int> peer, int tag) const {
  if (peer) CheckRank(*peer, "peer");
  Operation operation(peer ? OpType::RECV : OpType::RECVANYSOURCE,
                      peer ? HCCL_TITLE("recv") : HCCL_TITLE("recvAnySource"), {tensor});
  HCCL_REQUIRE(peer || !tensor.is_cuda(), "a receive into a CUDA tensor must name its source");
  operation.peer = peer.value_or(HCCL_ANY_PEER);
  operation.tag = tag;
  if (!tensor.is_cuda()) operation.source = std::make_shared<int>(operation.peer);
  operation.rounds = {[=, into = operation.buffers.Output(tensor), element = Sent(tensor),
                       length = tensor.numel(), from = operation.peer,
                       source = operation.source.get()](hcclComm_t comm, hcclStream_t stream) {
    return hcclRecvTagged(into, element.Count(length), element.type, from, tag, source, comm,
                          stream);
  }};
  operation.results = {tensor};
  return operation;
}

}  // namespace hccl::pytorch
