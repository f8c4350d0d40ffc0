// The out-of-band socket of a link whose frames use other paths. It carried the greetings, and now
// carries the messages that set paths up and take them down. End-of-file means that the peer is
// gone.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "transport/rails/link_params.h"

namespace hccl::rails {

// This struct is sent on the wire as it is.
struct PathMessage {
  // A note concerns no path. It wakes the peer, whose transport gets the private data.
  enum class Kind : uint16_t { kOffer = 0xa701, kAnswer, kDown, kNote };

  Kind kind{};
  uint16_t path = 0;
  uint32_t generation = 0;
  Pair pair;  // As the sender sees it.
  uint16_t unused = 0;
  PrivateData private_data{};
};

class SideChannel {
 public:
  void Start(Fd socket);
  void Close() { socket_.Close(); }
  const Fd& socket() const { return socket_; }

  // Bytes that the socket cannot take are queued for Push.
  void Send(const PathMessage& message);
  // Writes queued bytes, and returns whether any are left.
  bool Push();
  // Fails once the peer has closed its end.
  Status Receive(absl::FunctionRef<void(const PathMessage&)> take);

 private:
  Fd socket_;
  std::string unsent_;
  PathMessage incoming_;
  size_t received_ = 0;
};

}  // namespace hccl::rails
