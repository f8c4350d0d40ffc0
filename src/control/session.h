// A communicator's handle on the control plane, for threads other than the control thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "control/member.h"

namespace hccl {

class Session {
 public:
  static StatusOr<std::unique_ptr<Session>> Open(const Identity& identity);
  Session(std::shared_ptr<EventLoop> loop, const Identity& identity);
  ~Session() { Leave(); }

  // Tells the other ranks that this one leaves. The data plane is not called again, and no other
  // method may be called afterwards.
  void Leave();

  // Start-up fails as soon as `cancelled` gives an error.
  void SetCancellation(std::function<Status()> cancelled) { cancelled_ = std::move(cancelled); }

  // Each of these runs Member's method of the same name, and blocks until that has finished.
  Status Listen(const Address& address);
  StatusOr<std::vector<std::string>> Join(const StatusOr<std::string>& peer_info);
  void AdoptMembership(const Membership& membership, const Session* predecessor);
  Status Start(DataPlane* data_plane, const std::string& name);
  StatusOr<Membership> Reconfigure(const JoinRequest& request);
  StatusOr<Membership> WaitAsSpare(const std::string& peer_info, const Membership& membership);

  // This is valid after Listen.
  const Contact& contact() const { return member_->contact(); }
  // This is the same on all ranks, once they have joined.
  uint64_t CommunicatorId() const { return member_->id(); }

  // These run `use` on the control thread. Post returns at once, and Run once it has run.
  void Post(std::function<void(Member&)> use) {
    loop_->Post(IfAlive(member_.get(), std::move(use)));
  }
  void Run(absl::FunctionRef<void(Member&)> use) {
    loop_->Run([&] { use(*member_); });
  }

  // Only the control thread may use this, as it does in the callbacks of DataPlane.
  Member& member() { return *member_; }

 private:
  template <typename Result, typename Begin>
  Result Await(const Begin& begin);

  const std::shared_ptr<EventLoop> loop_;
  std::shared_ptr<Member> member_;
  std::function<Status()> cancelled_;
};

}  // namespace hccl
