#include "transport/ofi/in_process_endpoints.h"

#include <utility>

namespace hccl::ofi {

void InProcessEndpoints::Add(const std::string& address) {
  const std::lock_guard lock(mutex_);
  endpoints_[address] = State::kAlone;
}

bool InProcessEndpoints::Join(const std::string& address, const std::string& peer) {
  const std::lock_guard lock(mutex_);
  const auto other = endpoints_.find(peer);
  if (other == endpoints_.end()) return true;
  if (other->second == State::kGone) return false;
  for (State* state : {&endpoints_[address], &other->second}) {
    if (std::exchange(*state, State::kJoined) == State::kAlone) ++joined_;
  }
  return true;
}

void InProcessEndpoints::Retire(const std::string& address, std::shared_ptr<void> objects) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(endpoints_[address], State::kGone) != State::kJoined) return;
  retired_.push_back(std::move(objects));
  if (--joined_ == 0) retired_.clear();
}

}  // namespace hccl::ofi
