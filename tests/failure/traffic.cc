#include "failure/traffic.h"

namespace hccl::failure {
namespace {

template <typename Call>
hcclResult_t InLibrary(const Rank& me, const Call& call) {
  in_test_code = false;
  const hcclResult_t result = me.Finish(call());
  in_test_code = true;
  return result;
}

}  // namespace

hcclResult_t Traffic::Next() {
  enum { kAllReduce, kReduce, kReduceScatter, kAllGather, kAllToAll, kBroadcast, kShift, kKinds };
  const int kind = static_cast<int>(random_() % kKinds);
  const uint32_t limit =
      large_ && random_() % 2 == 0 ? (2U << 20) / me_.size : 2U << random_() % 16;
  const int count = static_cast<int>(random_() % limit);
  const int root = static_cast<int>(random_() % me_.size);
  const int salt = ++step_;
  const int me = me_.number;
  const int size = me_.size;
  const int before = (me + size - 1) % size;
  const auto value = [&](int rank, int i) { return i + 1000 * rank + salt; };
  const auto sum = [&](int i) { return (i + salt) * size + 500 * size * (size - 1); };

  std::vector<int32_t> in(count * (kind == kReduceScatter || kind == kAllToAll ? size : 1));
  std::vector<int32_t> out(count * (kind == kAllGather || kind == kAllToAll ? size : 1), -1);
  for (int i = 0; i < std::ssize(in); ++i) in[i] = value(me, i);
  hcclComm_t comm = me_.comm;
  hcclStream_t stream = me_.stream;
  void* handles[2] = {};
  if (registers_) {
    // These fail only after a fault, and then so does the call.
    hcclCommRegister(comm, in.data(), in.size() * sizeof(int32_t), &handles[0]);
    hcclCommRegister(comm, out.data(), out.size() * sizeof(int32_t), &handles[1]);
  }
  const hcclResult_t result = InLibrary(me_, [&] {
    switch (kind) {
      case kAllReduce:
        return hcclAllReduce(in.data(), out.data(), count, hcclInt32, hcclSum, comm, stream);
      case kReduce:
        return hcclReduce(in.data(), out.data(), count, hcclInt32, hcclSum, root, comm, stream);
      case kReduceScatter:
        return hcclReduceScatter(in.data(), out.data(), count, hcclInt32, hcclSum, comm, stream);
      case kAllGather:
        return hcclAllGather(in.data(), out.data(), count, hcclInt32, comm, stream);
      case kAllToAll:
        return hcclAlltoAll(in.data(), out.data(), count, hcclInt32, comm, stream);
      case kBroadcast:
        return hcclBroadcast(in.data(), out.data(), count, hcclInt32, root, comm, stream);
      default:
        if (const hcclResult_t begun = hcclGroupStart(); begun != hcclSuccess) return begun;
        const hcclResult_t sent =
            hcclSend(in.data(), count, hcclInt32, (me + 1) % size, comm, stream);
        const hcclResult_t received = hcclRecv(out.data(), count, hcclInt32, before, comm, stream);
        return std::max({sent, received, hcclGroupEnd()});
    }
  });
  for (void* handle : handles) {
    if (handle != nullptr) hcclCommDeregister(comm, handle);
  }
  if (result != hcclSuccess) return result;

  size_t wrong = 0;
  for (int i = 0; i < std::ssize(out); ++i) {
    const int expected[kKinds] = {sum(i),
                                  me == root ? sum(i) : -1,
                                  sum(me * count + i),
                                  value(i / count, i % count),
                                  value(i / count, me * count + i % count),
                                  value(root, i),
                                  value(before, i)};
    wrong += out[i] != expected[kind];
  }
  EXPECT_EQ(wrong, 0) << "success with wrong data, in call " << step_ << " of kind " << kind;
  return result;
}

hcclResult_t Traffic::Any(bool mine, bool& any) const {
  return InLibrary(
      me_, [&] { return hcclAllReduce(&mine, &any, 1, hcclBool, hcclMax, me_.comm, me_.stream); });
}

}  // namespace hccl::failure
