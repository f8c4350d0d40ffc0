#include "offload/queues/one_sided_queues.h"

namespace hccl {
namespace {

using Type = OpDescriptor::Type;

Launch MessageOf(const std::shared_ptr<const PreparedPlan>& plan, int peer, Route route,
                 uint64_t count) {
  return {{{.count = count, .route = route, .signature = plan->signature, .peer = peer}}, plan};
}

}  // namespace

Launch TransferQueue::Send(Route route, const void* bytes, uint64_t count) const {
  Launch send = MessageOf(window_table_.send, head->op.peer, route, count);
  send.input = static_cast<const std::byte*>(bytes);
  return send;
}

Launch TransferQueue::Receive(Route route, void* bytes, uint64_t count) const {
  Launch receive = MessageOf(window_table_.receive, head->op.peer, route, count);
  receive.output = static_cast<std::byte*>(bytes);
  return receive;
}

Progress RequestQueue::Start(Task& task) {
  const OpDescriptor& op = task.op;
  WindowTable::Puts& puts = window_table_.puts[op.peer];
  if (op.type == Type::kPut || op.type == Type::kSignal) ++puts.started;
  // The peer may have left since, and has every right to.
  if (op.type == Type::kFlush && puts.applied == puts.started) return Progress::kDone;
  task.puts_before = puts.started;
  request_ = {op.count, op.offset, op.window, op.index, op.type};
  request_is_done_ = false;
  return AfterRun(task, StartPlan(Send(kRequestRoute, &request_, sizeof request_)));
}

Progress RequestQueue::AfterRun(const Task& task, Progress progress) {
  if (progress != Progress::kDone || std::exchange(request_is_done_, true)) return progress;
  if (task.op.type == Type::kGet || task.op.type == Type::kFlush) return Progress::kRequeue;
  return task.op.count > 0 ? Continue(Send(kRequestRoute, task.input, task.op.count)) : progress;
}

Progress ReplyQueue::Start(Task& task) {
  return AfterRun(task, Continue(Receive(kReplyRoute, task.output, task.op.count)));
}

// A reply shows that the puts which came before its request were applied.
Progress ReplyQueue::AfterRun(const Task& task, Progress progress) {
  if (progress == Progress::kDone) window_table_.puts[task.op.peer].applied = task.puts_before;
  return progress;
}

Progress ServiceQueue::Start(Task& task) {
  request_is_done_ = false;
  return AfterRun(task.op.peer, StartPlan(Receive(kRequestRoute, &request_, sizeof request_)));
}

bool ServiceQueue::UsesWindow() const {
  return request_.type == Type::kPut || request_.type == Type::kGet;
}

Progress ServiceQueue::AfterRun(int peer, Progress progress) {
  if (progress == Progress::kDone && !std::exchange(request_is_done_, true)) progress = Serve(peer);
  if (progress != Progress::kDone) return progress;
  if (UsesWindow()) --window_table_.windows[request_.window].users;
  if (request_.signal != OpDescriptor::kNoSignal) ++window_table_.signals[{peer, request_.signal}];
  return progress;
}

// Checks the request, and starts its transfer if it has one.
Progress ServiceQueue::Serve(int peer) {
  const bool replies = request_.type == Type::kGet || request_.type == Type::kFlush;
  std::span<std::byte> memory;
  if (UsesWindow()) {
    const auto found = window_table_.windows.find(request_.window);
    if (found == window_table_.windows.end() || !found->second.open) {
      return Fail(Error(hcclInvalidUsage,
                        "rank %d tried to %s a window that rank %d has released; flush, and let "
                        "the target know, before it deregisters",
                        peer, replies ? "read from" : "write to", rank_));
    }
    memory = found->second.memory;
    ++found->second.users;
  }
  if (request_.offset > memory.size() || request_.bytes > memory.size() - request_.offset) {
    return Fail(Error(hcclInvalidArgument,
                      "rank %d asked for %d bytes at offset %d, but the window of rank %d has %d",
                      peer, request_.bytes, request_.offset, rank_, memory.size()));
  }
  memory = memory.subspan(request_.offset, request_.bytes);
  if (replies) return Continue(Send(kReplyRoute, memory.data(), memory.size()));
  return memory.empty() ? Progress::kDone
                        : Continue(Receive(kRequestRoute, memory.data(), memory.size()));
}

Progress SignalQueue::Start(Task& task) {
  // With a link, the wait ends at once if the peer leaves.
  links_.Want(task.op.peer);
  return Advance(task);
}

Progress SignalQueue::Advance(Task& task) {
  uint64_t& raised = window_table_.signals[{task.op.peer, task.op.index}];
  if (raised < task.op.count) return Progress::kBlocked;
  raised -= task.op.count;
  return Progress::kDone;
}

}  // namespace hccl
