#include "control/session.h"

#include <future>

namespace hccl {

StatusOr<std::unique_ptr<Session>> Session::Open(const Identity& identity) {
  HCCL_ASSIGN_OR_RETURN(std::shared_ptr<EventLoop> loop, EventLoop::Get());
  return std::make_unique<Session>(std::move(loop), identity);
}

Session::Session(std::shared_ptr<EventLoop> loop, const Identity& identity)
    : loop_(std::move(loop)), member_(Member::Make(*loop_, identity)) {}

void Session::Leave() {
  if (member_ == nullptr) return;
  loop_->Run([&] {
    const std::shared_ptr<Member> member = std::move(member_);
    try {
      member->Leave();
    } catch (const std::bad_alloc&) {
      // Without its leave message, the neighbours take this for a death.
    }
  });
}

template <typename Result, typename Begin>
Result Session::Await(const Begin& begin) {
  const auto outcome = std::make_shared<std::promise<Result>>();
  std::future<Result> future = outcome->get_future();
  loop_->Run([&] { begin([outcome](const Result& result) { outcome->set_value(result); }); });
  while (cancelled_ &&
         future.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    const Status reason = cancelled_();
    if (!reason.ok()) Run([&](Member& member) { member.Fail(reason); });
  }
  return future.get();
}

Status Session::Listen(const Address& address) {
  Status status;
  Run([&](Member& member) { status = member.Listen(address); });
  return status;
}

StatusOr<std::vector<std::string>> Session::Join(const StatusOr<std::string>& peer_info) {
  const auto joined = Await<Status>([&](auto done) { member_->Join(peer_info, std::move(done)); });
  HCCL_RETURN_IF_ERROR(peer_info.status());
  HCCL_RETURN_IF_ERROR(joined);
  std::vector<std::string> peer_infos;
  Run([&](Member& member) { peer_infos = member.TakePeerInfos(); });
  return peer_infos;
}

void Session::AdoptMembership(const Membership& membership, const Session* predecessor) {
  Run([&](Member& member) {
    member.AdoptMembership(membership, predecessor != nullptr ? predecessor->member_ : nullptr);
  });
}

Status Session::Start(DataPlane* data_plane, const std::string& name) {
  auto status =
      Await<Status>([&](auto done) { member_->Start(data_plane, name, std::move(done)); });
  cancelled_ = nullptr;
  return status;
}

StatusOr<Membership> Session::Reconfigure(const JoinRequest& request) {
  return Await<StatusOr<Membership>>(
      [&](auto done) { member_->Reconfigure(request, std::move(done)); });
}

StatusOr<Membership> Session::WaitAsSpare(const std::string& peer_info,
                                          const Membership& membership) {
  return Await<StatusOr<Membership>>(
      [&](auto done) { member_->WaitAsSpare(peer_info, membership, std::move(done)); });
}

}  // namespace hccl
