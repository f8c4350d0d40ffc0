#include "transport/ofi/in_process_endpoints.h"

#include <utility>

namespace hccl::ofi {

void InProcessEndpoints::Add(const std::string& address) {
  const MutexLock lock(mutex_);
  endpoints_[address].state = State::kAlone;
}

bool InProcessEndpoints::Join(const std::string& address, const std::string& peer) {
  const MutexLock lock(mutex_);
  const auto other = endpoints_.find(peer);
  if (other == endpoints_.end()) return true;
  if (other->second.state == State::kGone) return false;
  for (State* state : {&endpoints_[address].state, &other->second.state}) {
    if (std::exchange(*state, State::kJoined) == State::kAlone) ++joined_;
  }
  return true;
}

void InProcessEndpoints::Retire(const std::string& address, std::shared_ptr<void> objects) {
  const MutexLock lock(mutex_);
  Entry& entry = endpoints_.at(address);
  if (std::exchange(entry.state, State::kGone) != State::kJoined) return;
  entry.retired_objects = std::move(objects);
  if (--joined_ > 0) return;
  for (auto& [name, each] : endpoints_) each.retired_objects.reset();
}

}  // namespace hccl::ofi
