// A thread's group. Operations go straight into a group of hccl's, and start-ups wait here.
#pragma once

#include "nccl/start_up.h"

namespace hccl::nccl {

class Group {
 public:
  Status Start();
  Status End();

  bool open() const { return depth_ > 0; }
  // Launches it now, or at the end of the group.
  Status Add(StartUp start_up);
  // After a failed call the group launches nothing, and its end gives that call's error.
  void Fail(const Status& error);

 private:
  int depth_ = 0;
  Status error_;
  std::vector<StartUp> start_ups_;
};

Group& ThisThreadsGroup();

// This is the form of Enter for the calls that a group collects.
template <typename Body>
ncclResult_t EnterInGroup(const char* function, const Body& body) noexcept {
  return Enter(function, [&] {
    Status status = Guarded(body);
    if (!status.ok()) ThisThreadsGroup().Fail(status);
    return status;
  });
}

}  // namespace hccl::nccl
