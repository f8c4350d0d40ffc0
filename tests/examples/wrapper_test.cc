// hccl.hpp. Every rank of a job runs these tests, whatever its size.
#include <gmock/gmock.h>

#include <array>
#include <functional>
#include <list>
#include <numeric>
#include <thread>
#include <vector>

#include "hccl/hccl.hpp"

namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Ints = std::vector<int>;

template <typename... T>
constexpr bool kMoveOnly = ((std::is_nothrow_move_constructible_v<T> &&
                             !std::is_copy_constructible_v<T> && !std::is_copy_assignable_v<T> &&
                             std::is_nothrow_destructible_v<T>)&&...);
static_assert(kMoveOnly<hccl::Comm, hccl::Stream, hccl::Group, hccl::Buffer<float>,
                        hccl::Registration, hccl::PreMulSum>);

template <typename In, typename Out>
constexpr bool kCanAllReduce = requires(hccl::Comm comm) {
  comm.AllReduce(std::declval<In>(), std::declval<Out>());
};
static_assert(kCanAllReduce<const Ints&, std::array<int, 3>&>);
static_assert(kCanAllReduce<int (&)[3], std::span<int>>);
static_assert(!kCanAllReduce<Ints&, const Ints&>);
static_assert(!kCanAllReduce<Ints&, std::vector<float>&>);
static_assert(!kCanAllReduce<Ints, Ints&>, "a temporary");
static_assert(!kCanAllReduce<std::list<int>&, Ints&>);
static_assert(!kCanAllReduce<std::vector<long double>&, std::vector<long double>&>);

const hccl::Comm& World() {
  static const hccl::Comm world = hccl::Comm::FromEnv();
  return world;
}

Ints Sequence(int count, int first, int step = 1) {
  Ints values(count);
  for (int i = 0; i < count; ++i) values[i] = first + i * step;
  return values;
}

void ExpectThrows(hcclResult_t result, const char* text, const std::function<void()>& call) {
  try {
    call();
    ADD_FAILURE() << "nothing was thrown for: " << text;
  } catch (const hccl::Exception& error) {
    EXPECT_EQ(error.result(), result) << error.what();
    EXPECT_THAT(error.what(), HasSubstr(text));
  }
}

class WrapperTest : public testing::Test {
 protected:
  template <typename T>
  T Reduced(hcclRedOp_t op, T on_rank_zero, T elsewhere) {
    T value = rank_ == 0 ? on_rank_zero : elsewhere;
    comm_.AllReduce(std::span(&value, 1), op);
    return value;
  }

  hccl::Comm comm_ = World().Split(0, World().rank());
  const int rank_ = comm_.rank();
  const int ranks_ = comm_.size();
  const int last_ = ranks_ - 1;
  const int rank_sum_ = ranks_ * last_ / 2;
};

TEST_F(WrapperTest, AGroupThatAnExceptionEndsSubmitsNothing) {
  Ints values = {1};
  Ints too_long(2);
  ExpectThrows(hcclInvalidArgument, "", [&] {
    const hccl::Group group;
    comm_.AllReduce(values, std::span(too_long).first(1));
    comm_.AllReduce(values, too_long);
  });
  EXPECT_THAT(too_long, Each(0));
}

TEST_F(WrapperTest, DeducesTypes) {
  EXPECT_EQ(Reduced<int8_t>(hcclMin, -1, 1), -1);
  EXPECT_EQ(Reduced<uint16_t>(hcclMax, 0xffff, 1), 0xffff);
  EXPECT_EQ(Reduced<long long>(hcclSum, 1LL << 40, 1), (1LL << 40) + last_);
  EXPECT_EQ(Reduced<double>(hcclSum, 0.5, 1), 0.5 + last_);
  EXPECT_TRUE(Reduced(hcclSum, true, true));
  // Times one, which is one only in the right format.
  EXPECT_EQ(Reduced(hcclProd, hccl::Float16{0x4200}, hccl::Float16{0x3c00}), hccl::Float16{0x4200});
  EXPECT_EQ(Reduced(hcclProd, hccl::Bfloat16{0x4040}, hccl::Bfloat16{0x3f80}),
            hccl::Bfloat16{0x4040});
  EXPECT_EQ(Reduced(hcclProd, hccl::Float8e4m3{0x44}, hccl::Float8e4m3{0x38}),
            hccl::Float8e4m3{0x44});
  EXPECT_EQ(Reduced(hcclProd, hccl::Float8e5m2{0x42}, hccl::Float8e5m2{0x3c}),
            hccl::Float8e5m2{0x42});
}

TEST_F(WrapperTest, Reduces) {
  const Ints in = Sequence(ranks_, rank_);
  const Ints sums = Sequence(ranks_, rank_sum_, ranks_);
  Ints out(ranks_), block(1), at_root(rank_ == last_ ? ranks_ : 0);
  comm_.AllReduce(in, out);
  EXPECT_EQ(out, sums);
  comm_.ReduceScatter(in, block);
  EXPECT_THAT(block, ElementsAre(sums[rank_]));
  comm_.Reduce(in, at_root, hcclMax, last_);
  EXPECT_EQ(at_root, rank_ == last_ ? Sequence(ranks_, last_) : Ints());
}

TEST_F(WrapperTest, MovesData) {
  const Ints row = Sequence(ranks_, 10 * rank_);
  const Ints column = Sequence(ranks_, rank_, 10);
  Ints one = {rank_}, all(ranks_), at_root(rank_ == last_ ? ranks_ : 0);
  comm_.AllGather(one, all);
  EXPECT_EQ(all, Sequence(ranks_, 0));
  comm_.Gather(one, at_root, last_);
  EXPECT_EQ(at_root, rank_ == last_ ? all : Ints());
  comm_.Broadcast(one, last_);
  EXPECT_THAT(one, ElementsAre(last_));
  comm_.Scatter(at_root, one, last_);
  EXPECT_THAT(one, ElementsAre(rank_));
  comm_.AlltoAll(row, all);
  EXPECT_EQ(all, column);

  std::vector<size_t> ones(ranks_, 1), offsets(ranks_);
  std::iota(offsets.begin(), offsets.end(), 0);
  const std::vector<size_t> reversed(offsets.rbegin(), offsets.rend());
  comm_.AlltoAllv(row, ones, offsets, all, ones, reversed);
  EXPECT_EQ(all, Ints(column.rbegin(), column.rend()));
}

TEST_F(WrapperTest, RefusesWrongSizesBeforeCalling) {
  Ints one(1), many(ranks_ + 1);
  const auto refused = [](const char* text, const std::function<void()>& call) {
    ExpectThrows(hcclInvalidArgument, text, call);
  };
  refused("output has 1 elements, but needs", [&] { comm_.AllReduce(many, one); });
  refused("reduce's output", [&] { comm_.Reduce(many, one, hcclSum, rank_); });
  refused("reducescatter's input", [&] { comm_.ReduceScatter(many, one); });
  refused("broadcast's input", [&] { comm_.Broadcast(one, many, rank_); });
  refused("allgather's output", [&] { comm_.AllGather(one, many); });
  refused("gather's output", [&] { comm_.Gather(one, many, rank_); });
  refused("scatter's input", [&] { comm_.Scatter(many, one, rank_); });
  refused(ranks_ == 1 ? "output" : "do not divide", [&] { comm_.AlltoAll(many, one); });
  const std::vector<size_t> ones(ranks_, 1), huge(ranks_, SIZE_MAX);
  refused("list of counts", [&] { comm_.AlltoAllv(many, {}, ones, many, ones, ones); });
  refused("of its input", [&] { comm_.AlltoAllv(many, ones, huge, many, ones, ones); });
  refused("of its output", [&] { comm_.AlltoAllv(many, ones, ones, one, ones, ones); });
  EXPECT_EQ(Reduced(hcclSum, 1, 1), ranks_);
}

TEST_F(WrapperTest, ThrowsTheLibrarysSentence) {
  Ints values(1);
  ExpectThrows(hcclInvalidArgument, "77", [&] { comm_.Broadcast(values, 77); });
}

TEST_F(WrapperTest, GroupEndsOnceByEndOrByScope) {
  Ints received(1);
  const auto pass_on = [&](const Ints& sent) {
    hccl::Group group;
    comm_.Send(sent, (rank_ + 1) % ranks_);
    comm_.Recv(received, (rank_ + last_) % ranks_);
    return hccl::Group(std::move(group));
  };
  const Ints first = {rank_}, second = {rank_ + 100};
  pass_on(first).End();
  EXPECT_EQ(received[0], (rank_ + last_) % ranks_);
  { const hccl::Group group = pass_on(second); }
  EXPECT_EQ(received[0], (rank_ + last_) % ranks_ + 100);
  EXPECT_EQ(hcclGroupEnd(), hcclInvalidUsage);
}

TEST_F(WrapperTest, StreamRunsInOrderAndDrainsWhenDestroyed) {
  Ints values(1000, 1);
  {
    const hccl::Stream stream;
    comm_.AllReduce(values, hcclSum, stream);
    comm_.Barrier(stream);
    while (!stream.Query()) std::this_thread::yield();
    EXPECT_THAT(values, Each(ranks_));
    comm_.AllReduce(values, hcclSum, stream);
    stream.Synchronize();
    EXPECT_THAT(values, Each(ranks_ * ranks_));
    comm_.AllReduce(values, hcclSum, stream);
  }
  EXPECT_THAT(values, Each(ranks_ * ranks_ * ranks_));
}

TEST_F(WrapperTest, PremultipliesARegisteredBuffer) {
  hccl::Buffer<float> first(1000);
  hccl::Buffer<float> values = std::move(first);
  EXPECT_EQ(std::count(values.begin(), values.end(), 0.0F), 1000);
  std::fill(values.begin(), values.end(), 2.0F);
  const hccl::Registration registration = comm_.Register(values);
  const hccl::PreMulSum op = comm_.MakePreMulSum(static_cast<float>(rank_ + 1));
  comm_.AllReduce(values, op);
  EXPECT_EQ(std::count(values.begin(), values.end(), 2 * (rank_sum_ + ranks_)), 1000);

  EXPECT_EQ(hccl::Buffer<float>(0).size(), 0);
  ExpectThrows(hcclInvalidArgument, "cannot fit", [] { hccl::Buffer<double> b(SIZE_MAX / 4); });
}

TEST_F(WrapperTest, PreMulSumIsFreedWithItsOwner) {
  hcclRedOp_t raw = hcclSum;
  {
    const hccl::PreMulSum op = comm_.MakePreMulSum(2);
    raw = op;
  }
  EXPECT_EQ(hcclRedOpDestroy(raw, comm_.get()), hcclInvalidArgument);
}

TEST_F(WrapperTest, HandlesMayOutliveTheCommunicator) {
  Ints values(8);
  const hccl::Registration registration = comm_.Register(values);
  const hccl::PreMulSum op = comm_.MakePreMulSum(2);
  EXPECT_EQ(comm_.AsyncError(), hcclSuccess);
  World().Barrier();
  comm_.Destroy();
  EXPECT_FALSE(comm_);
  ExpectThrows(hcclInvalidUsage, "destroyed", [&] { comm_.AlltoAll(values, values); });
}

TEST_F(WrapperTest, EachCollectivePassesItsOptionsOn) {
  const auto ranks = static_cast<size_t>(comm_.size());
  std::vector<float> one(1, 1), result(1), all(ranks, 1), results(ranks);
  std::vector<size_t> counts(ranks, 1), offsets(ranks), received(ranks);
  std::iota(offsets.begin(), offsets.end(), 0);
  using C = const hccl::CollConfig&;
  const std::vector<std::function<void(C)>> calls = {
      [&](C c) { comm_.AllReduce(one, result, hcclSum, {}, c); },
      [&](C c) { comm_.AllReduce(result, hcclSum, {}, c); },
      [&](C c) { comm_.Reduce(one, result, hcclSum, 0, {}, c); },
      [&](C c) { comm_.ReduceScatter(all, result, hcclSum, {}, c); },
      [&](C c) { comm_.Broadcast(one, result, 0, {}, c); },
      [&](C c) { comm_.Broadcast(result, 0, {}, c); },
      [&](C c) { comm_.AllGather(one, results, {}, c); },
      [&](C c) { comm_.Gather(one, results, 0, {}, c); },
      [&](C c) { comm_.Scatter(all, result, 0, {}, c); },
      [&](C c) { comm_.AlltoAll(all, results, {}, c); },
      [&](C c) { comm_.AlltoAllv(all, counts, offsets, results, counts, offsets, {}, c); },
      [&](C c) { comm_.AlltoAllvDynamic(all, counts, results, received, {}, c); }};
  for (const auto& call : calls) {
    call({.wire = hcclWireInt8});
    ExpectThrows(hcclInvalidArgument, "the algorithm", [&] { call({.algorithm = "rign"}); });
    ExpectThrows(hcclInvalidArgument, "the wire tier", [&] { call({.wire_tier = "attic"}); });
    ExpectThrows(hcclInvalidArgument, "7 is not a wire format",
                 [&] { call({.wire = static_cast<hcclWire_t>(7)}); });
  }
  comm_.AllReduce(one, hcclSum, {}, {.algorithm = "ring", .wire = hcclWireBfloat16});
  EXPECT_THAT(one, ElementsAre(ranks));
}

TEST_F(WrapperTest, ASimulatedGroupRunsNothing) {
  Ints values(1000, 1);
  hccl::Group group;
  comm_.AllReduce(values);
  const float us = group.SimulateEnd();
  EXPECT_TRUE(us > 0 || last_ == 0) << us;
  ExpectThrows(hcclInvalidUsage, "has ended", [&] { group.SimulateEnd(); });
  comm_.AllReduce(values);
  EXPECT_THAT(values, Each(comm_.size()));
}

TEST_F(WrapperTest, AbortMayBeRepeated) {
  hccl::Comm alone(1, hccl::GetUniqueId(), 0);
  EXPECT_EQ(alone.size(), 1);
  alone.Abort();
  alone.Abort();
  ExpectThrows(hcclAborted, "aborted", [&] { alone.Barrier(); });
}

TEST_F(WrapperTest, SplitWithoutAColorIsEmpty) {
  const hccl::Comm part = comm_.Split(rank_ == 0 ? HCCL_SPLIT_NOCOLOR : 1, -rank_);
  EXPECT_EQ(static_cast<bool>(part), rank_ != 0);
  EXPECT_EQ(part.rank(), rank_ == 0 ? -1 : last_ - rank_);
}

}  // namespace
