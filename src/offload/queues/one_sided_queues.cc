#include "offload/queues/one_sided_queues.h"

namespace hccl {
namespace {

Label LabelOfBytes(uint64_t count) {
  return LabelOf({.count = count, .kind = Kind::kSendRecv, .type = DataType::kUint8}, 0);
}

}  // namespace

void TransferQueue::StartSend(Route route, const void* bytes, uint64_t count) {
  executor_.Load({.plan = window_table_.send.get(),
                  .input = static_cast<const std::byte*>(bytes),
                  .label = LabelOfBytes(count),
                  .route = route,
                  .peer = peer_});
}

void TransferQueue::StartReceive(Route route, void* bytes, uint64_t count) {
  executor_.Load({.plan = window_table_.receive.get(),
                  .output = static_cast<std::byte*>(bytes),
                  .label = LabelOfBytes(count),
                  .route = route,
                  .peer = peer_});
}

Progress RequestQueue::Start(Task& task) {
  const Access& access = std::get<Access>(task.launch.operation);
  WindowTable::Puts& puts = window_table_.puts[peer_];
  if (access.type == Access::Type::kPut) ++puts.started;
  // The peer may have left since, and has every right to.
  if (access.type == Access::Type::kFlush && puts.applied == puts.started) return Progress::kDone;
  task.label.count = puts.started;
  bytes_remain_ = access.type == Access::Type::kPut && access.bytes > 0;
  StartSend(kRequestRoute, &access, sizeof access);
  return Advance(task);
}

Progress RequestQueue::Advance(Task& task) {
  if (const Progress progress = Run(); progress != Progress::kDone) return progress;
  const Access& access = std::get<Access>(task.launch.operation);
  if (!std::exchange(bytes_remain_, false)) {
    return access.type == Access::Type::kPut ? Progress::kDone : Progress::kRequeue;
  }
  StartSend(kRequestRoute, task.launch.input, access.bytes);
  executor_.CountAsContinuation();
  return std::max(Run(), Progress::kMoved);
}

Progress ReplyQueue::Start(Task& task) {
  StartReceive(kReplyRoute, task.launch.output, std::get<Access>(task.launch.operation).bytes);
  executor_.CountAsContinuation();
  return Advance(task);
}

// A reply shows that the puts which came before its request were applied.
Progress ReplyQueue::Advance(Task& task) {
  const Progress progress = Run();
  if (progress == Progress::kDone) window_table_.puts[peer_].applied = task.label.count;
  return progress;
}

Progress ServiceQueue::Start(Task& task) {
  admitted_ = false;
  StartReceive(kRequestRoute, &access_, sizeof access_);
  return Advance(task);
}

Progress ServiceQueue::Advance(Task& task) {
  if (const Progress progress = Run(); progress != Progress::kDone) return progress;
  if (!std::exchange(admitted_, true)) {
    if (Status refusal = Admit(); !refusal.ok()) return Break(refusal);
    if (access_.type != Access::Type::kPut || access_.bytes > 0) {
      executor_.CountAsContinuation();
      return std::max(Advance(task), Progress::kMoved);
    }
  }
  if (access_.window != Access::kNone) --window_table_.windows[access_.window].users;
  if (access_.signal != Access::kNone) ++window_table_.signals[{peer_, access_.signal}];
  return Progress::kDone;
}

// Checks the access, and starts its transfer if it has one.
Status ServiceQueue::Admit() {
  const bool puts = access_.type == Access::Type::kPut;
  std::span<std::byte> memory;
  if (access_.window != Access::kNone) {
    const auto found = window_table_.windows.find(access_.window);
    if (found == window_table_.windows.end() || !found->second.open) {
      return Error(hcclInvalidUsage,
                   "rank %d tried to %s a window that rank %d has released; flush, and let the "
                   "target know, before it deregisters",
                   peer_, puts ? "write to" : "read from", rank_);
    }
    memory = found->second.memory;
    ++found->second.users;
  }
  if (access_.offset > memory.size() || access_.bytes > memory.size() - access_.offset) {
    return Error(hcclInvalidArgument,
                 "rank %d asked for %d bytes at offset %d, but the window of rank %d has %d", peer_,
                 access_.bytes, access_.offset, rank_, memory.size());
  }
  memory = memory.subspan(access_.offset, access_.bytes);
  if (!puts) {
    StartSend(kReplyRoute, memory.data(), memory.size());
  } else if (!memory.empty()) {
    StartReceive(kRequestRoute, memory.data(), memory.size());
  }
  return OkStatus();
}

Progress SignalQueue::Start(Task& task) {
  // With a link, the wait ends at once if the peer leaves.
  links_.Want(std::get<SignalWait>(task.launch.operation).peer);
  return Advance(task);
}

Progress SignalQueue::Advance(Task& task) {
  const SignalWait& wait = std::get<SignalWait>(task.launch.operation);
  uint64_t& raised = window_table_.signals[{wait.peer, wait.signal}];
  if (raised < wait.count) return Progress::kBlocked;
  raised -= wait.count;
  return Progress::kDone;
}

}  // namespace hccl
