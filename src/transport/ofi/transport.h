// The libfabric transport: an endpoint on each NIC, for all of a worker's links. This part keeps
// receives posted, hands completions to their links, and arranges sleep.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>

#include "transport/network/context.h"
#include "transport/ofi/endpoint.h"
#include "transport/ofi/operation.h"
#include "transport/ofi/provider.h"

namespace hccl::ofi {

class OfiTransport final : public Transport, private network::Registrar {
 public:
  static StatusOr<std::unique_ptr<Transport>> Make(const Library& library, const LinkShape& shape,
                                                   const Settings& settings,
                                                   const ProviderFilter& filter,
                                                   const RailPlan& plan = {});
  OfiTransport(const OfiTransport&) = delete;
  ~OfiTransport() override { CloseEndpoints(); }

  StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) override;
  void Flush() override;
  bool Poll() override;
  bool PrepareToSleep() override;
  int wake_fd() const override { return context_.epoll.fd(); }
  MemoryRegistry* registry() override { return &context_.regions; }

  // The rest is for links.

  const std::string& name() const { return name_; }
  network::Context& context() { return context_; }
  Endpoint& endpoint(int nic = 0) const { return *ports_[nic].endpoint; }
  // Returns whether the provider has no descriptor to sleep on.
  bool needs_wakeup() const { return needs_wakeup_; }
  // Returns the pool for an Operation with a body of this size.
  network::BufferPool& PoolFor(size_t body_bytes) {
    return sizeof(Operation) + body_bytes <= short_.buffer_bytes() ? short_ : long_;
  }

  // The provider may have made a connection.
  void NoteConnection() { has_new_connection_ = true; }
  // Keeps Flush from returning before it has found the completion queues empty.
  void LookForSleepNotices() { must_drain_ = true; }
  // Has the next sleeps end by a timer for a while, since a message may come with no wake-up.
  void ExpectLateMessages() {
    expects_late_messages_ = true;
    timed_polls_ = 0;
  }
  // Makes wake_fd readable until the next PrepareToSleep.
  void WakeSleeper() { timer_.FireBy(TimerFd::Clock::now()); }
  void CountRead(int nic) { ++ports_[nic].reads; }
  void Forget(uint64_t link) { links_.erase(link); }
  // Ends all access to the user's memory. That takes closing the endpoints, which breaks all links.
  void RevokeMemory() { Stop(revoked_); }

 private:
  static constexpr size_t kLongBufferBytes = sizeof(Operation) + kLargestMessage;

  struct Port {
    explicit Port(std::unique_ptr<Endpoint> opened) : endpoint(std::move(opened)) {}

    const std::unique_ptr<Endpoint> endpoint;
    // The buffers that are free have yet to be posted.
    network::BufferPool receives{kLongBufferBytes, endpoint.get(), {.local_write = true}};
    int reads = 0;
  };

  OfiTransport(const LinkShape& shape, const Settings& settings, const RailPlan& plan);
  Status AddPort(const Library& library, ChosenNic chosen);
  Status GrowWithinLimit(network::BufferPool& pool, size_t count) const;
  Status Start();
  StatusOr<network::Registration> Register(std::span<std::byte> bytes,
                                           network::Access access) override;

  void Fail(const Status& cause) { Stop(WithContext(cause, name_)); }
  void Stop(const Status& failure);
  void CloseEndpoints();
  static void DiscardCompletions(Port& port);
  void FlushLinks();
  void PostReceives(Port& port);
  bool TakeCompletions();
  void TakeError(int nic);
  void OnCompleted(Port& port, Operation& operation, size_t bytes, const Status& outcome);
  void ScheduleTimedPoll();
  void SetCloseOnExecIfDue();

  std::deque<Port> ports_;  // They outlive all that is registered with them.
  std::vector<rails::Nic> nics_;
  std::string name_;
  Status revoked_;  // It is made in advance, because a link's destructor needs it.
  network::Context context_;
  network::BufferPool short_;
  network::BufferPool long_;

  std::unordered_map<uint64_t, OfiLink*> links_;
  bool needs_wakeup_ = false;
  bool moved_in_flush_ = false;
  bool must_drain_ = false;
  bool has_new_connection_ = false;
  TimerFd::Clock::time_point next_descriptor_scan_;
  Status failure_;

  TimerFd timer_;        // Unlike the bonds' timer, it is for a sleeper alone.
  int timed_polls_ = 0;  // Counts the timed polls since the last progress.
  bool expects_late_messages_ = false;
};

}  // namespace hccl::ofi
