// Two transports in one process, joined by links, and the steps that link tests are written in.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"
#include "transport/link.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), ::hccl::OkStatus())

namespace hccl {

// Only a failing test waits this long. It allows for an emulated guest on a busy host.
inline constexpr std::chrono::seconds kTestTimeout{60};

enum class SocketKind : uint8_t { kUnix, kIpv4, kIpv6 };

struct TransportUnderTest {
  std::string name;  // Letters, digits and underscores.
  std::function<StatusOr<std::unique_ptr<Transport>>(const LinkShape&, bool dialer)> make;
  SocketKind socket = SocketKind::kUnix;
  bool slow = false;            // The long tests send fewer frames.
  int socket_buffer_bytes = 0;  // Zero leaves the system's default.
  // If set, probes for hardware and says what is missing. Tests skip unless that is empty.
  std::function<std::string()> missing;
  // A new link has no path until both ends have polled, so AddLink trades a frame each way.
  bool finds_paths = false;
};

// Both ends of a non-blocking stream connection, over loopback if it is IP.
StatusOr<std::array<Fd, 2>> ConnectedSockets(SocketKind kind, int buffer_bytes = 0);
bool HasIpv6Loopback();
bool Readable(int fd, std::chrono::milliseconds within);

// Calls `done` until it holds. Returns false after kTestTimeout.
bool Eventually(absl::FunctionRef<bool()> done);

// The label and bytes, up to 1 MiB, of the test frame with this number.
Label LabelOf(uint64_t number);
std::span<const std::byte> PayloadOf(uint64_t number, size_t size);
// Sends that frame by Reserve and Commit, or returns false if there is no credit.
bool TrySend(Lane& lane, uint64_t number, size_t size);
// Posts a receive if the lane has posted receives. The frame arrives either way.
void PostRecv(Lane& lane, int ahead, const Label& label, std::span<std::byte> destination);
testing::AssertionResult IsFrame(const Frame* frame, uint64_t number, size_t size);

struct End {
  Lane& lane(int index = 0, int link = 0) const { return links[link]->lane(index); }
  ZeroCopy& zero_copy(int index = 0, int link = 0) const { return *lane(index, link).zero_copy(); }
  // Flushes and polls this end alone until `done`.
  bool PumpUntil(absl::FunctionRef<bool()> done) const;
  // Pumps this end until it may sleep and its wake_fd stays quiet for a moment.
  bool FallAsleep() const;

  std::unique_ptr<Transport> transport;
  std::vector<std::unique_ptr<Link>> links;
};

class LinkPair {
 public:
  // Makes both transports, and `links` links between them.
  Status Create(const TransportUnderTest& kind, const LinkShape& shape, int links = 1);
  Status AddLink();
  // All of AddLink but the answerer's Start, for which it returns the socket.
  StatusOr<Fd> AddUnstartedLink();

  // Flushes and polls both ends until `done`.
  bool PumpUntil(absl::FunctionRef<bool()> done) const;
  // Pumps for long enough that whatever is under way would usually have happened.
  void PumpAWhile() const;
  // Pumps until there is credit, and sends.
  bool Send(Lane& lane, uint64_t number, size_t size) const;
  // Pumps until there is a frame. Null if none comes.
  const Frame* Await(Lane& lane) const;
  // Awaits a frame, checks it and releases it.
  testing::AssertionResult Receive(Lane& lane, uint64_t number, size_t size) const;

  End dialer;
  End answerer;

 private:
  TransportUnderTest kind_;
};

}  // namespace hccl
