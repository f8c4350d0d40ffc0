#include "comm/windows.h"

#include <thread>

#include "comm/all_gather.h"
#include "scheduler/exposed_memory.h"

namespace hccl {
namespace {

Status UnknownWindow() {
  return Error(hcclInvalidArgument, "the window is not one of this communicator's, or is released");
}

// A message has the same entries at any size and for any peer, so this plan serves every access.
StatusOr<std::shared_ptr<const PreparedPlan>> PlanForBytes(Communicator& communicator,
                                                           int32_t Collective::*peer_field) {
  Collective call = {.count = 1, .kind = Kind::kSendRecv, .type = DataType::kUint8};
  call.*peer_field = communicator.rank();
  std::shared_ptr<const PreparedPlan> plan;
  HCCL_RETURN_IF_ERROR(communicator.plans().Find(call, plan));
  return plan;
}

}  // namespace

Windows::~Windows() {
  for (const auto& [id, window] : windows_) ExposedMemory::Get().Remove(id);
}

Status Windows::StartWorker() {
  if (communicator_.submitter().mode() == Mode::kHost) {
    return Error(hcclInvalidUsage,
                 "windows need an engine to serve them, and HCCL_MODE=host has none");
  }
  HCCL_ASSIGN_OR_RETURN(const auto send, PlanForBytes(communicator_, &Collective::to));
  HCCL_ASSIGN_OR_RETURN(const auto receive, PlanForBytes(communicator_, &Collective::from));
  written_ = std::vector<std::atomic<bool>>(communicator_.ranks());
  if (owned_submitter_ == nullptr) owned_submitter_ = communicator_.AddWorker();
  HCCL_RETURN_IF_ERROR(communicator_.StartWorker(*owned_submitter_));
  static_cast<Worker&>(*owned_submitter_->runner()).WithWindowTable([&](WindowTable& window_table) {
    window_table.send = send;
    window_table.receive = receive;
  });
  submitter_.store(owned_submitter_.get());
  return OkStatus();
}

StatusOr<uint64_t> Windows::Add(std::span<std::byte> memory) {
  static std::atomic<uint64_t> last_id{0};
  const MutexLock adding(adding_);
  if (submitter_.load() == nullptr) HCCL_RETURN_IF_ERROR(StartWorker());
  // Without a registration, verbs copies.
  Window window = {{next_index_++}, memory, communicator_.registrations().Add(memory).value_or(0)};
  worker().WithWindowTable(
      [&](WindowTable& window_table) { window_table.windows[window.index] = {memory}; });
  // No rank returns, and so none makes an access, before all have opened the window.
  StatusOr<std::vector<uint64_t>> sizes = AllGather<uint64_t>(communicator_, memory.size());
  if (!sizes.ok()) {
    Close(window.index);
    Deregister(window.registration);
    return sizes.status();
  }
  window.sizes = *std::move(sizes);
  const uint64_t id = ++last_id;
  ExposedMemory::Get().Add(id, memory);
  const MutexLock lock(mutex_);
  windows_.emplace(id, std::move(window));
  return id;
}

Status Windows::Remove(uint64_t id) {
  MutexLock lock(mutex_);
  const auto removed = windows_.extract(id);
  lock.Unlock();
  if (removed.empty()) return UnknownWindow();
  Close(removed.mapped().index);
  ExposedMemory::Get().Remove(id);
  Deregister(removed.mapped().registration);
  return OkStatus();
}

void Windows::Release(std::span<std::byte> memory) {
  std::vector<int> overlapping;
  {
    const MutexLock lock(mutex_);
    for (const auto& [id, window] : windows_) {
      if (Overlap(window.memory, memory)) overlapping.push_back(window.index);
    }
  }
  for (const int index : overlapping) Close(index);
}

// A link may be using the memory for another call. If the registration outlived it, links would go
// on sending these pages once the address holds new ones. The watchdog bounds this wait too.
void Windows::Deregister(uint64_t registration) {
  while (ResultOf(communicator_.registrations().Remove(registration)) == hcclInvalidUsage &&
         communicator_.error().ok()) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

// The watchdog bounds the wait: an access that stalls fails the worker.
void Windows::Close(int index) {
  for (bool in_use = true;; std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    worker().WithWindowTable([&](WindowTable& window_table) {
      WindowTable::Window& window = window_table.windows[index];
      window.open = false;
      in_use = window.users > 0 && !communicator_.failed();
      if (!in_use) window_table.windows.erase(index);
    });
    if (!in_use) return;
  }
}

void Windows::Stop() {
  stopped_.store(true);
  if (submitter_.load() != nullptr) worker().Stop();
}

StatusOr<Submitter*> Windows::submitter() {
  if (stopped_.load()) return Error(hcclAborted, "the process is exiting");
  if (Submitter* submitter = submitter_.load(); submitter != nullptr) return submitter;
  return Error(
      hcclInvalidUsage,
      "one-sided operations need a window; call hcclCommWindowRegister on all ranks first");
}

StatusOr<Windows::Target> Windows::Find(uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = windows_.find(id);
  if (found == windows_.end()) return UnknownWindow();
  return static_cast<const Target&>(found->second);
}

Status Windows::Resolve(uint64_t id, OpDescriptor& access) {
  const MutexLock lock(mutex_);
  const auto found = windows_.find(id);
  return found != windows_.end() ? found->second.Resolve(access) : UnknownWindow();
}

Status Windows::Target::Resolve(OpDescriptor& access) const {
  const uint64_t size = sizes[access.peer];
  if (access.offset > size || access.count > size - access.offset) {
    return Error(hcclInvalidArgument, "%d bytes at offset %d lie outside rank %d's window of %d",
                 access.count, access.offset, access.peer, size);
  }
  access.window = index;
  return OkStatus();
}

}  // namespace hccl
