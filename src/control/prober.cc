#include "control/prober.h"

#include <algorithm>

namespace hccl {
namespace {

// TCP sends a lost SYN again after a second.
constexpr std::chrono::milliseconds kLongestLoss{1500};

}  // namespace

void Prober::Ask(int peer, const std::optional<Probe>& probe) {
  Call& call = calls_.try_emplace(peer, Call{.since = EventLoop::Clock::now()}).first->second;
  if (call.connection != nullptr) return;
  call.connection = Connection::Dial(loop_, peers_.contacts[peer]);
  call.connection->KeepAlive(link_timeout_);
  call.connection->SetHandlers(nullptr,
                               IfAlive(this, [peer](Prober& self, const Connection::Ptr& /*ended*/,
                                                    const Status& /*why*/) { self.OnEnd(peer); }));
  call.connection->Send(MessageType::kProbe, probe ? BytesOf(*probe) : "");
}

void Prober::OnEnd(int peer) {
  const Connection::Ptr ended = std::exchange(calls_.at(peer).connection, nullptr);
  if (ended->end_reason() != Connection::EndReason::kUnreachable) calls_.erase(peer);
}

EventLoop::Clock::duration Prober::Silence(int peer) const {
  const auto found = calls_.find(peer);
  if (found == calls_.end()) return {};
  const Call& call = found->second;
  if (call.connection != nullptr && call.connection->acknowledged()) return {};
  return EventLoop::Clock::now() - call.since;
}

std::set<int> Prober::Unreachable() const {
  std::set<int> peers = outages_;
  for (const auto& [peer, call] : calls_) {
    if (Silence(peer) >= std::min(kLongestLoss, link_timeout_ / 2)) peers.insert(peer);
  }
  return peers;
}

void Prober::KeepOnly(const std::set<int>& peers) {
  std::erase_if(calls_, [&](const auto& each) {
    return !peers.contains(each.first) && Silence(each.first) > kLongestLoss;
  });
}

}  // namespace hccl
