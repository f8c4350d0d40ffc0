#include "api/trial.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace hccl::test {
namespace {

// A prime, so that no slice, part or block is a whole number of periods.
constexpr size_t kPeriod = 1021;
constexpr size_t kGuardBytes = 128;
constexpr std::byte kGuard{0xa5};

// Fills `bytes` with the endless repetition of `period`, from its byte `from` onwards.
void Repeat(const Bytes& period, size_t from, std::byte* into, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const size_t start = (from + done) % period.size();
    const size_t length = std::min(period.size() - start, bytes - done);
    std::memcpy(into + done, &period[start], length);
    done += length;
  }
}

// Special values swamp a fold of many ranks, so most places hold plain fractions.
Bytes AwkwardInput(DataType type, size_t count, std::mt19937_64& random) {
  Bytes input = reference::AwkwardValues(type, count, random());
  for (size_t i = 0; IsFloat(type) && i < count; ++i) {
    if (i % 4 == 3) continue;
    reference::Encode(type, std::uniform_real_distribution(-2.0, 2.0)(random),
                      &input[i * SizeOf(type)]);
  }
  return input;
}

size_t RandomCount(size_t most, std::mt19937_64& random) {
  const size_t power = size_t{1} << random() % 21;
  const std::array<size_t, 4> choices = {random() % 10, power - 1 + random() % 3,
                                         power + random() % power, random()};
  return choices[random() % choices.size()] % (most + 1);
}

}  // namespace

hcclDataType_t PublicType(DataType type) {
  static constexpr std::array kTypes = {hcclInt8,    hcclUint8,    hcclInt32,      hcclUint32,
                                        hcclInt64,   hcclUint64,   hcclFloat16,    hcclFloat32,
                                        hcclFloat64, hcclBfloat16, hcclFloat8e4m3, hcclFloat8e5m2,
                                        hcclInt16,   hcclUint16,   hcclBool};
  return kTypes.at(static_cast<size_t>(type));
}

hcclRedOp_t PublicOp(ReduceOp op) {
  static constexpr std::array kOps = {hcclSum, hcclProd, hcclMax, hcclMin,
                                      hcclAvg, hcclBand, hcclBor, hcclBxor};
  return kOps.at(static_cast<size_t>(op));
}

std::mt19937_64 SeededRandom(uint64_t stream) {
  return std::mt19937_64(stream << 32 | static_cast<uint32_t>(GTEST_FLAG_GET(random_seed)));
}

Call RandomCall(Kind kind, int ranks, size_t most_bytes, std::mt19937_64& random) {
  Call call = {.kind = kind};
  do {
    call.type = static_cast<DataType>(random() % kDataTypeNames.size());
    if (Reduces(kind)) call.op = static_cast<ReduceOp>(random() % kReduceOpNames.size());
  } while (!Supports(call.type, call.op));
  call.count = RandomCount(most_bytes / SizeOf(call.type), random);
  call.root = static_cast<int>(random() % ranks);
  const std::array<uint64_t, 3> placements = {0, kEveryRank, random()};
  call.in_place = placements[random() % placements.size()];
  call.values = Reduces(kind) ? Values::kExact : Values::kAwkward;
  call.seed = random();
  return call;
}

Trial::Trial(const Call& call, int ranks) : call_(call) {
  std::mt19937_64 random(call.seed);
  const size_t period = std::min(kPeriod, call.count * ranks + 1);
  const bool exact = call.values == Values::kExact;
  if (exact) inputs_ = reference::ExactInputs(call.type, call.op, ranks, period, random());
  for (int rank = 0; rank < ranks; ++rank) {
    if (!exact) inputs_.push_back(AwkwardInput(call.type, period, random));
    if (!exact && Reduces(call.kind) && ranks > 16) {
      inputs_.back() = reference::WithoutOverflow(call.type, inputs_.back());
    }
    if (call.op != ReduceOp::kPreMulSum) continue;
    scalars_.push_back(reference::Encode(call.type, {exact ? 2 : 0.7 + 0.6 * rank}));
  }
  if (Reduces(call.kind)) reduced_ = reference::Reduce(call.type, call.op, inputs_, {scalars_});
  if (call.kind != Kind::kAllToAllV) return;

  // In place, two ranks swap blocks of one size. Otherwise one rank has nothing to send.
  counts_.assign(ranks, std::vector<size_t>(ranks));
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; ++to) {
      const std::array<size_t, 3> choices = {0, call.count, RandomCount(call.count, random)};
      counts_[from][to] = choices[random() % choices.size()];
      if (call.in_place != 0 && to < from) counts_[from][to] = counts_[to][from];
      if (call.in_place == 0 && from == call.root && ranks > 2) counts_[from][to] = 0;
    }
  }
}

namespace {

// Lays blocks out in any order, with gaps. Returns their offsets, and last the length of all.
std::vector<size_t> Scatter(const std::vector<size_t>& counts, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<size_t> order(counts.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::vector<size_t> offsets(counts.size() + 1);
  for (const size_t block : order) {
    offsets[block] = offsets.back() + random() % 3;
    offsets.back() = offsets[block] + counts[block];
  }
  return offsets;
}

}  // namespace

Part::Part(const Trial& trial, int rank)
    : trial_(trial),
      call_(trial.call_),
      rank_(rank),
      ranks_(static_cast<int>(trial.inputs_.size())),
      random_(call_.seed + rank) {
  const size_t one = call_.count;
  const size_t all = one * ranks_;
  const size_t at_root = rank == call_.root ? 1 : 0;
  const auto expect_from_each = [&](size_t from) {
    for (int peer = 0; peer < ranks_; ++peer) Expect(peer * one, trial.inputs_[peer], from, one);
  };
  switch (call_.kind) {
    case Kind::kAllReduce:
      Place(one, one);
      Expect(0, trial.reduced_, 0, one);
      break;
    case Kind::kReduceScatter:
      Place(all, one);
      Expect(0, trial.reduced_, rank * one, one);
      break;
    case Kind::kReduce:
      Place(one, at_root * one);
      Expect(0, trial.reduced_, 0, at_root * one);
      break;
    case Kind::kAllGather:
      Place(one, all);
      expect_from_each(0);
      break;
    case Kind::kGather:
      Place(one, at_root * all);
      if (rank == call_.root) expect_from_each(0);
      break;
    case Kind::kAllToAll:
      Place(all, all);
      expect_from_each(rank * one);
      break;
    case Kind::kBroadcast:
      Place(at_root * one, one);
      Expect(0, trial.inputs_[call_.root], 0, one);
      break;
    case Kind::kScatter:
      Place(at_root * all, one);
      Expect(0, trial.inputs_[call_.root], rank * one, one);
      break;
    case Kind::kSendRecv:
      Place(one, one);
      Expect(0, trial.inputs_[(rank + ranks_ - call_.root) % ranks_], 0, one);
      break;
    case Kind::kBarrier:
      Place(0, 0);
      break;
    case Kind::kAllToAllV: {
      const auto send_offsets = [&](int of) { return Scatter(trial.counts_[of], call_.seed + of); };
      sent_ = {trial.counts_[rank], send_offsets(rank)};
      for (const auto& counts : trial.counts_) received_.counts.push_back(counts[rank]);
      const bool in_place = (call_.in_place >> rank & 1) != 0;
      received_.offsets = in_place ? sent_.offsets : Scatter(received_.counts, random_());
      Place(sent_.offsets.back(), received_.offsets.back());
      for (int peer = 0; peer < ranks_; ++peer) {
        Expect(received_.offsets[peer], trial.inputs_[peer], send_offsets(peer)[rank],
               received_.counts[peer]);
      }
    }
  }
}

void Part::Place(size_t input_count, size_t output_count) {
  const size_t size = SizeOf(call_.type);
  const size_t input_bytes = input_count * size;
  output_bytes_ = output_count * size;
  const auto after = [&](size_t end) { return end + kGuardBytes + random_() % 16 * size; };
  input_ = output_ = after(0);
  if ((call_.in_place >> rank_ & 1) == 0 || call_.kind == Kind::kSendRecv) {
    output_ = after(*input_ + input_bytes);
  } else if (input_bytes < output_bytes_) {
    *input_ += rank_ * input_bytes;
  } else if (output_bytes_ < input_bytes) {
    *output_ += rank_ * output_bytes_;
  }
  // A rank might wrongly write a block to a buffer that it should not use.
  const size_t output_room = std::max(output_bytes_, call_.count * size);
  initial_.assign(after(std::max(*input_ + input_bytes, *output_ + output_room)), kGuard);
  Repeat(trial_.inputs_[rank_], 0, &initial_[*input_], input_bytes);
  expected_ = initial_;
  if ((call_.allocated >> rank_ & 1) != 0) {
    void* memory = nullptr;
    EXPECT_HCCL_OK(hcclMemAlloc(&memory, initial_.size()));
    storage_.reset(memory, hcclMemFree);
  } else {
    storage_.reset(std::malloc(initial_.size()), std::free);
  }
  memory_ = {static_cast<std::byte*>(storage_.get()), initial_.size()};
  Reset();
  if (input_count == 0 && random_() % 2 == 0) input_.reset();
  if (output_count == 0 && random_() % 2 == 0) output_.reset();
}

void Part::Expect(size_t at, const Bytes& period, size_t from, size_t count) {
  const size_t size = SizeOf(call_.type);
  if (count > 0) Repeat(period, from * size, &expected_[*output_ + at * size], count * size);
}

hcclResult_t Part::Submit(hcclComm_t comm, hcclStream_t stream) {
  if (call_.op != ReduceOp::kPreMulSum) return Enqueue(PublicOp(call_.op), comm, stream);
  hcclRedOp_t op = hcclSum;
  EXPECT_HCCL_OK(hcclRedOpCreatePreMulSum(
      &op, const_cast<std::byte*>(trial_.scalars_[rank_].data()), PublicType(call_.type),
      random_() % 2 == 0 && copy_ == nullptr ? hcclScalarDevice : hcclScalarHostImmediate, comm));
  const hcclResult_t result = Enqueue(op, comm, stream);
  EXPECT_HCCL_OK(hcclRedOpDestroy(op, comm));
  return result;
}

hcclResult_t Part::Enqueue(hcclRedOp_t op, hcclComm_t comm, hcclStream_t stream) {
  std::byte* const memory = copy_ != nullptr ? copy_ : memory_.data();
  const void* in = input_ ? memory + *input_ : nullptr;
  void* out = output_ ? memory + *output_ : nullptr;
  const size_t count = call_.count;
  const hcclDataType_t type = PublicType(call_.type);
  const int root = call_.root;
  switch (call_.kind) {
    case Kind::kAllReduce:
      return hcclAllReduce(in, out, count, type, op, comm, stream);
    case Kind::kReduceScatter:
      return hcclReduceScatter(in, out, count, type, op, comm, stream);
    case Kind::kReduce:
      return hcclReduce(in, out, count, type, op, root, comm, stream);
    case Kind::kAllGather:
      return hcclAllGather(in, out, count, type, comm, stream);
    case Kind::kGather:
      return hcclGather(in, out, count, type, root, comm, stream);
    case Kind::kAllToAll:
      return hcclAlltoAll(in, out, count, type, comm, stream);
    case Kind::kBroadcast:
      return hcclBroadcast(in, out, count, type, root, comm, stream);
    case Kind::kScatter:
      return hcclScatter(in, out, count, type, root, comm, stream);
    case Kind::kBarrier:
      return hcclBarrier(comm, stream);
    case Kind::kSendRecv:
      EXPECT_HCCL_OK(hcclGroupStart());
      EXPECT_HCCL_OK(hcclSend(in, count, type, (rank_ + root) % ranks_, comm, stream));
      EXPECT_HCCL_OK(hcclRecv(out, count, type, (rank_ + ranks_ - root) % ranks_, comm, stream));
      return hcclGroupEnd();
    case Kind::kAllToAllV: {
      // Copies, which are freed while the call may still be pending.
      const Blocks sent = sent_;
      const Blocks received = received_;
      return hcclAlltoAllv(in, sent.counts.data(), sent.offsets.data(), out, received.counts.data(),
                           received.offsets.data(), type, comm, stream);
    }
  }
  return hcclInternalError;
}

testing::AssertionResult Part::Correct() const {
  if (std::memcmp(memory_.data(), expected_.data(), memory_.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const auto [found, wanted] = std::mismatch(memory_.begin(), memory_.end(), expected_.begin());
  return testing::AssertionFailure()
         << Name(call_.kind) << "(" << call_.count << " " << Name(call_.type) << ", "
         << Name(call_.op) << ", root " << call_.root << "), in place mask " << call_.in_place
         << ", data seed " << call_.seed << ", --gtest_random_seed=" << GTEST_FLAG_GET(random_seed)
         << ": on rank " << rank_ << ", byte "
         << found - memory_.begin() - static_cast<ptrdiff_t>(output_.value_or(0))
         << " from the output's start is " << static_cast<int>(*found) << ", not "
         << static_cast<int>(*wanted);
}

Bytes Part::Output() const {
  const std::byte* begin = &memory_[output_.value_or(0)];
  return {begin, begin + output_bytes_};
}

testing::AssertionResult Passes(const Trial& trial, const Rank& self, hcclStream_t stream) {
  Part part(trial, self.rank);
  hcclResult_t result = part.Submit(self.comm, stream);
  if (result == hcclSuccess) result = hcclStreamSynchronize(stream);
  return result == hcclSuccess ? part.Correct() : Gave(result, hcclSuccess);
}

void RunCalls(int ranks, const Variables& settings, const std::vector<Call>& calls) {
  std::vector<Trial> trials;
  trials.reserve(calls.size());
  for (const Call& call : calls) trials.emplace_back(call, ranks);
  RunRanks(ranks, settings, [&](Rank& self) {
    for (const Trial& trial : trials) ASSERT_TRUE(Passes(trial, self));
  });
}

std::vector<Variables> ModesAndTransports() {
  std::vector<Variables> all;
  for (const char* mode : kModes) {
    for (const char* transport : kTransports) {
      all.push_back({{"HCCL_MODE", mode}, {"HCCL_TRANSPORT", transport}});
    }
  }
  return all;
}

}  // namespace hccl::test
