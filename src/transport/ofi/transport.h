// The libfabric transport: one endpoint for all of a worker's links. This part keeps receives
// posted, hands completions to their links, and arranges sleep.
#pragma once

#include <chrono>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/epoll.h"
#include "base/settings.h"
#include "transport/link.h"
#include "transport/ofi/memory.h"
#include "transport/ofi/provider.h"
#include "transport/timer_fd.h"

namespace hccl::ofi {

class OfiLink;

class OfiTransport final : public Transport {
 public:
  static StatusOr<std::unique_ptr<Transport>> Make(const Library& library, const LinkShape& shape,
                                                   const Settings& settings,
                                                   const ProviderFilter& filter);
  OfiTransport(const OfiTransport&) = delete;
  ~OfiTransport() override { CloseEndpoint(); }

  StatusOr<std::unique_ptr<Link>> Open(int peer, bool dialer) override;
  void Flush() override;
  bool Poll() override;
  bool PrepareToSleep() override;
  int wake_fd() const override { return epoll_.fd(); }
  MemoryRegistry* registry() override { return &regions_; }

  // The rest is for links and lanes.

  const std::string& name() const { return name_; }
  const LinkShape& shape() const { return shape_; }
  std::chrono::milliseconds link_timeout() const { return link_timeout_; }
  Endpoint& endpoint() { return *endpoint_; }
  Regions& regions() { return regions_; }
  // The first pool is for acks and references, and the second for eager frames.
  BufferPool& control_messages() { return control_messages_; }
  BufferPool& messages() { return messages_; }
  // These are bounce buffers for large frames in unregistered memory: at the sender, and at the
  // receiver.
  BufferPool& staged_frames() { return staged_frames_; }
  BufferPool& fetched_frames() { return fetched_frames_; }
  // Returns whether some buffer will be freed, provided that the peers poll.
  bool has_buffers_in_flight() const;

  void ScheduleFlush(OfiLink& link) { scheduled_.push_back(&link); }
  // Has the next Poll call FetchAll on every link.
  void ScheduleFetch() { fetch_scheduled_ = true; }
  // The provider may have made a connection.
  void NoteConnection() { has_new_connection_ = true; }
  // Keeps Flush from returning before it has found the completion queue empty.
  void LookForSleepNotices() { must_drain_ = true; }
  // Has the next sleeps end by a timer for a while, since a message may come with no wake-up.
  void ExpectLateMessages() {
    expects_late_messages_ = true;
    timed_polls_ = 0;
  }
  // Makes wake_fd readable until the next PrepareToSleep.
  void WakeSleeper() { timer_.FireBy(TimerFd::Clock::now()); }
  void CountRead() { ++reads_; }
  Status Watch(int fd, uint64_t link) { return epoll_.Watch(fd, {.u64 = link}); }
  void StopWatching(int fd) { epoll_.Unwatch(fd); }
  void Forget(uint64_t link);
  // Ends all access to the user's memory. That takes closing the endpoint, which breaks all links.
  void RevokeMemory() { Stop(revoked_); }

 private:
  OfiTransport(std::unique_ptr<Endpoint> endpoint, const LinkShape& shape,
               const Settings& settings);
  Status Start();

  OfiLink* Find(uint64_t link) const;
  void Fail(const Status& cause) { Stop(WithContext(cause, name_)); }
  void Stop(const Status& failure);
  void CloseEndpoint();
  void DiscardCompletions();
  void PostReceives();
  void FlushLinks();
  bool TakeCompletions();
  void TakeError();
  void OnReceived(Buffer* buffer, size_t bytes);
  void OnCompleted(Buffer* buffer, const Status& outcome);
  void OnLossFromUnknownPeer(const Status& cause);
  bool TakeEvents();
  bool AnnounceSleep();
  void ScheduleTimedPoll();
  void SetCloseOnExecIfDue();

  const std::unique_ptr<Endpoint> endpoint_;
  const std::string name_;
  const Status revoked_;  // It is made in advance, because a link's destructor needs it.
  const LinkShape shape_;
  const std::chrono::milliseconds link_timeout_;
  Regions regions_;
  BufferPool receive_buffers_;
  BufferPool control_messages_;
  BufferPool messages_;
  BufferPool staged_frames_;
  BufferPool fetched_frames_;
  const size_t receives_wanted_;
  size_t receives_ = 0;
  int reads_ = 0;

  std::unordered_map<uint64_t, OfiLink*> links_;
  std::vector<OfiLink*> scheduled_;
  bool fetch_scheduled_ = false;
  bool moved_in_flush_ = false;
  bool must_drain_ = false;
  bool has_new_connection_ = false;
  TimerFd::Clock::time_point next_descriptor_scan_;
  Status failure_;

  Epoll epoll_;
  TimerFd timer_;
  int timed_polls_ = 0;  // Counts the timed polls since the last progress.
  bool expects_late_messages_ = false;
};

}  // namespace hccl::ofi
