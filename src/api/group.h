// One thread's blocking calls, and the calls that it has made since hcclGroupStart.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "api/entry.h"

namespace hccl {

class CallGroup {
 public:
  // The result is null unless this thread is in a group.
  static CallGroup* Open() {
    CallGroup& group = PerThread<CallGroup>();
    return group.is_open() ? &group : nullptr;
  }
  bool is_open() const { return depth_ > 0; }
  // The thread's blocking calls use this stream, in a group or not.
  Stream& own_stream() { return own_stream_; }

  static void Start() { ++PerThread<CallGroup>().depth_; }
  static Status End();
  // Drops the calls, and returns their predicted time in nanoseconds.
  static StatusOr<int64_t> SimulateEnd();

  // A group can start in line while all its calls are blocking ones on one communicator. This
  // returns false if the call would end that. It takes the pin if it needs it.
  bool TryAdd(const InLineCall& call, Communicators::Pin& communicator) {
    if (call.blocks != nullptr || !requests_.empty()) return false;
    if (calls_.empty()) {
      communicators_.push_back(std::move(communicator));
    } else if (&*communicators_.back() != &*communicator) {
      return false;
    }
    calls_.push_back(call);
    return true;
  }
  // It takes the request, and the pins that it needs.
  Status Add(StreamRequest& request, Communicators::Pin& communicator, Streams::Pin& stream);
  // The start-ups of a group run side by side, so that one thread can make several ranks. Those of
  // one `sequence` run in order, since other ranks match them by their order.
  void Add(uint64_t sequence, std::function<Status()> start_up) {
    start_ups_[sequence].push_back(std::move(start_up));
  }
  bool Uses(const Communicator& communicator) const;
  // After a failed call the group submits nothing, and its end gives that call's error.
  void Poison(const Status& error) { error_.Update(error); }
  void PoisonWithoutAllocating() { Poison(out_of_memory_); }

 private:
  Status Submit();
  Status SubmitRequests();
  void DropRequests();
  Status TurnCallsIntoRequests();
  Status RunStartUps();

  int depth_ = 0;
  Stream own_stream_;
  const Status out_of_memory_ = Error(hcclSystemError, "a call of the group ran out of memory");
  Status error_;
  std::vector<Communicators::Pin> communicators_;
  std::vector<Streams::Pin> streams_;
  // At most one of these two has anything in it.
  std::vector<InLineCall> calls_;
  std::vector<StreamRequest> requests_;
  std::map<uint64_t, std::vector<std::function<Status()>>> start_ups_;
};

// These do what Report does, and also poison the open group.
[[gnu::cold]] hcclResult_t ReportInGroup(const char* function, const Status& error);
[[gnu::cold]] hcclResult_t ReportInGroup(const char* function,
                                         const std::exception& exception) noexcept;

// Enter, for the calls that a group collects.
template <typename Body>
hcclResult_t EnterInGroup(const char* function, const Body& body) noexcept {
  try {
    const Status status = body();
    return status.ok() ? hcclSuccess : ReportInGroup(function, status);
  } catch (const std::exception& exception) {
    return ReportInGroup(function, exception);
  }
}

}  // namespace hccl
