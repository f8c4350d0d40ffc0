#include "transport/link_pair.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <random>
#include <thread>

namespace hccl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr size_t kLargestPayload = 1 << 20;
constexpr std::chrono::milliseconds kMoment{20};

StatusOr<std::array<Fd, 2>> UnixSockets() {
  int raw[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | kSocketFlags, 0, raw) != 0) {
    return SystemError("socketpair");
  }
  return std::array{*Fd::Open("adopt", [&] { return raw[0]; }),
                    *Fd::Open("adopt", [&] { return raw[1]; })};
}

// Buffers are sized before connecting, since the handshake announces the window.
StatusOr<Fd> IpSocket(int family, int buffer_bytes) {
  HCCL_ASSIGN_OR_RETURN(
      Fd fd, Fd::Open("socket", [&] { return socket(family, SOCK_STREAM | kSocketFlags, 0); }));
  for (const int option : {SO_SNDBUF, SO_RCVBUF}) {
    if (buffer_bytes > 0 &&
        setsockopt(fd.get(), SOL_SOCKET, option, &buffer_bytes, sizeof buffer_bytes) != 0) {
      return SystemError("setsockopt");
    }
  }
  return fd;
}

void Pump(const End& end) {
  end.transport->Flush();
  end.transport->Poll();
}

}  // namespace

StatusOr<std::array<Fd, 2>> ConnectedSockets(SocketKind kind, int buffer_bytes) {
  if (kind == SocketKind::kUnix) return UnixSockets();
  sockaddr_in v4{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  const bool is_v4 = kind == SocketKind::kIpv4;
  auto* address = is_v4 ? reinterpret_cast<sockaddr*>(&v4) : reinterpret_cast<sockaddr*>(&v6);
  socklen_t length = is_v4 ? sizeof v4 : sizeof v6;

  HCCL_ASSIGN_OR_RETURN(const Fd listener, IpSocket(address->sa_family, buffer_bytes));
  if (bind(listener.get(), address, length) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), address, &length) != 0) {
    return SystemError("listening on loopback");
  }
  HCCL_ASSIGN_OR_RETURN(Fd dialed, IpSocket(address->sa_family, buffer_bytes));
  if (connect(dialed.get(), address, length) != 0 && errno != EINPROGRESS) {
    return SystemError("connect");
  }
  if (!Readable(listener.get(), kTestTimeout)) return SystemError("accept", ETIMEDOUT);
  HCCL_ASSIGN_OR_RETURN(Fd accepted, Fd::Open("accept", [&] {
                          return accept4(listener.get(), nullptr, nullptr, kSocketFlags);
                        }));
  return std::array{std::move(dialed), std::move(accepted)};
}

bool HasIpv6Loopback() {
  const StatusOr<Fd> fd = IpSocket(AF_INET6, 0);
  const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  return fd.ok() &&
         bind(fd->get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

bool Readable(int fd, std::chrono::milliseconds within) {
  pollfd entry{.fd = fd, .events = POLLIN};
  int ready = 0;
  do {
    ready = poll(&entry, 1, static_cast<int>(within.count()));
  } while (ready < 0 && errno == EINTR);
  return ready > 0;
}

bool Eventually(absl::FunctionRef<bool()> done) {
  const Clock::time_point deadline = Clock::now() + kTestTimeout;
  for (int tries = 1; !done(); ++tries) {
    if (Clock::now() > deadline) return false;
    // A software device needs the processor too.
    if (tries > 1000) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

Label LabelOf(uint64_t number) {
  return {.count = ~number,
          .number = static_cast<uint32_t>(number),
          .signature = static_cast<uint32_t>(number * 0x9e3779b9)};
}

std::span<const std::byte> PayloadOf(uint64_t number, size_t size) {
  constexpr size_t kStarts = 65521;
  static const std::vector<uint64_t> noise = [] {
    std::vector<uint64_t> words((kLargestPayload + kStarts) / sizeof(uint64_t) + 1);
    std::mt19937_64 random(1);
    for (uint64_t& word : words) word = random();
    return words;
  }();
  HCCL_CHECK(size <= kLargestPayload);
  return std::as_bytes(std::span(noise)).subspan(number * 251 % kStarts, size);
}

bool TrySend(Lane& lane, uint64_t number, size_t size) {
  std::byte* room = lane.Reserve(size);
  if (room == nullptr) return false;
  EXPECT_EQ(reinterpret_cast<uintptr_t>(room) % 8, 0U) << "Reserve(" << size << ") is misaligned";
  std::memcpy(room, PayloadOf(number, size).data(), size);
  lane.Commit(LabelOf(number), size);
  return true;
}

void PostRecv(Lane& lane, int ahead, const Label& label, std::span<std::byte> destination) {
  PostedReceives* receives = lane.zero_copy()->receives();
  if (receives != nullptr) receives->PostRecv(ahead, label, destination);
}

testing::AssertionResult IsFrame(const Frame* frame, uint64_t number, size_t size) {
  const auto failure = [&] {
    return testing::AssertionFailure() << "frame " << number << " of " << size << " bytes ";
  };
  if (frame == nullptr) return failure() << "did not arrive";
  if (frame->label != LabelOf(number)) return failure() << "has label " << frame->label.number;
  if (frame->size != size) return failure() << "has " << frame->size << " bytes";
  if (size > 0 && std::memcmp(frame->data, PayloadOf(number, size).data(), size) != 0) {
    return failure() << "has the wrong contents";
  }
  return testing::AssertionSuccess();
}

bool End::PumpUntil(absl::FunctionRef<bool()> done) const {
  return Eventually([&] {
    if (done()) return true;
    Pump(*this);
    return false;
  });
}

bool End::FallAsleep() const {
  transport->Flush();
  return PumpUntil(
      [&] { return transport->PrepareToSleep() && !Readable(transport->wake_fd(), kMoment); });
}

Status LinkPair::Create(const TransportUnderTest& kind, const LinkShape& shape, int links) {
  kind_ = kind;
  dialer.links.clear();
  answerer.links.clear();
  HCCL_ASSIGN_OR_RETURN(dialer.transport, kind.make(shape, true));
  HCCL_ASSIGN_OR_RETURN(answerer.transport, kind.make(shape, false));
  for (int i = 0; i < links; ++i) HCCL_RETURN_IF_ERROR(AddLink());
  return OkStatus();
}

Status LinkPair::AddLink() {
  HCCL_ASSIGN_OR_RETURN(Fd socket, AddUnstartedLink());
  HCCL_RETURN_IF_ERROR(answerer.links.back()->Start(std::move(socket)));
  if (!kind_.finds_paths) return OkStatus();
  Lane& near = dialer.links.back()->lane(0);
  Lane& far = answerer.links.back()->lane(0);
  if (!Send(near, 0, 0) || !Receive(far, 0, 0) || !Send(far, 0, 0) || !Receive(near, 0, 0)) {
    return Error(hcclRemoteError, "no path was found");
  }
  dialer.transport->Flush();
  PumpAWhile();
  return OkStatus();
}

StatusOr<Fd> LinkPair::AddUnstartedLink() {
  HCCL_ASSIGN_OR_RETURN(auto sockets, ConnectedSockets(kind_.socket, kind_.socket_buffer_bytes));
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Link> dialed,
                        dialer.transport->Open(/*peer=*/1, /*dialer=*/true));
  const Greeting first = dialed->greeting();
  HCCL_ASSIGN_OR_RETURN(std::unique_ptr<Link> answered,
                        answerer.transport->Open(/*peer=*/0, /*dialer=*/false));
  HCCL_RETURN_IF_ERROR(answered->Accept(first));
  HCCL_RETURN_IF_ERROR(dialed->Accept(answered->greeting()));
  HCCL_RETURN_IF_ERROR(dialed->Start(std::move(sockets[0])));
  dialer.links.push_back(std::move(dialed));
  answerer.links.push_back(std::move(answered));
  return std::move(sockets[1]);
}

bool LinkPair::PumpUntil(absl::FunctionRef<bool()> done) const {
  return dialer.PumpUntil([&] {
    if (done()) return true;
    Pump(answerer);
    return false;
  });
}

void LinkPair::PumpAWhile() const {
  const Clock::time_point end = Clock::now() + kMoment;
  int rounds = 0;
  PumpUntil([&] { return ++rounds > 100 && Clock::now() > end; });
}

bool LinkPair::Send(Lane& lane, uint64_t number, size_t size) const {
  return PumpUntil([&] { return TrySend(lane, number, size); });
}

const Frame* LinkPair::Await(Lane& lane) const {
  const Frame* frame = nullptr;
  PumpUntil([&] { return (frame = lane.Peek()) != nullptr; });
  return frame;
}

testing::AssertionResult LinkPair::Receive(Lane& lane, uint64_t number, size_t size) const {
  const Frame* frame = Await(lane);
  testing::AssertionResult result = IsFrame(frame, number, size);
  if (frame != nullptr) lane.Release();
  return result;
}

}  // namespace hccl
