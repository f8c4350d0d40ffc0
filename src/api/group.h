// The calls that a thread has made since hcclGroupStart.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "api/entry.h"

namespace hccl {

class CallGroup {
 public:
  // The result is null unless this thread is in a group.
  static CallGroup* Open() { return open_; }

  static void Start();
  static Status End();

  // It takes the request, and the pins that it needs.
  void Add(StreamRequest& request, Communicators::Pin& communicator, Streams::Pin& stream) {
    if (communicators_.empty() || communicators_.back().get() != request.communicator) {
      communicators_.push_back(std::move(communicator));
    }
    if (stream) streams_.push_back(std::move(stream));
    requests_.push_back(std::move(request));
  }
  // The start-ups of a group run side by side, so that one thread can make several ranks. Those of
  // one `sequence` run in order, since other ranks match them by their order.
  void Add(uint64_t sequence, std::function<Status()> start_up) {
    start_ups_[sequence].push_back(std::move(start_up));
  }
  bool Uses(const Communicator& communicator) const;
  // After a failed call the group submits nothing, and its end gives that call's error.
  void Poison(const Status& error) { error_.Update(error); }

 private:
  Status Submit();
  Status RunStartUps();

  static inline thread_local CallGroup* open_ = nullptr;

  int depth_ = 0;
  Status error_;
  std::vector<Communicators::Pin> communicators_;
  std::vector<Streams::Pin> streams_;
  std::vector<StreamRequest> requests_;
  std::map<uint64_t, std::vector<std::function<Status()>>> start_ups_;
};

// Enter, for the calls that a group collects.
template <typename Body>
hcclResult_t EnterInGroup(const char* function, const Body& body) noexcept {
  return Enter(function, [&] {
    Status status;
    try {
      status = body();
    } catch (const std::exception& exception) {
      status = MakeError(hcclSystemError, exception.what());
    }
    if (!status.ok() && CallGroup::Open() != nullptr) {
      CallGroup::Open()->Poison(WithContext(status, function));
    }
    return status;
  });
}

}  // namespace hccl
