#include "transport/ofi/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "transport/ofi/transport.h"

namespace hccl::ofi {
namespace {

// A completed send should have reached the peer's host, but on TCP it may be in this host's socket.
// So closing waits for the peer's word, or this long. Even an idle rank polls more often.
constexpr std::chrono::milliseconds kConfirmationWait{500};
// A rank that never sleeps would otherwise let bells fill the socket, and hide its end.
constexpr uint64_t kMessagesBetweenSocketReads = 256;

Status PeerClosed() { return Error(hcclRemoteError, "the peer closed the connection"); }

}  // namespace

OfiLink::OfiLink(OfiTransport& transport, uint64_t id, bool dialer)
    : transport_(transport), id_(id), dialer_(dialer) {
  for (int index = 0; index < transport.shape().lanes; ++index) {
    lanes_.push_back(std::make_unique<OfiLane>(transport, *this, index));
  }
}

OfiLink::~OfiLink() {
  Log(LogLevel::kInfo, "a link of %s closes, having received %d messages and read %d bytes by RMA",
      transport_.name(), messages_received_, bytes_read_);
  Break(Error(hcclAborted, "the link was closed"));
  if (std::any_of(lanes_.begin(), lanes_.end(),
                  [](const auto& lane) { return lane->exposes_memory(); })) {
    transport_.Fail(Error(hcclAborted, "another link was closed in the middle of a transfer"));
  }
  transport_.Forget(id_);
}

Introduction OfiLink::Introduce() const {
  const Endpoint& endpoint = transport_.endpoint();
  const LinkShape& shape = transport_.shape();
  Introduction own{.link = id_,
                   .address_format = endpoint.info().addr_format,
                   .slot_bytes = static_cast<uint32_t>(shape.slot_bytes),
                   .lanes = static_cast<uint16_t>(shape.lanes),
                   .slots = static_cast<uint16_t>(shape.slots),
                   .needs_bell = endpoint.wait_fd() < 0};
  absl::string_view(endpoint.info().fabric_attr->prov_name)
      .copy(own.provider.data(), own.provider.size() - 1);
  return own;
}

Greeting OfiLink::greeting() const {
  const Introduction own = Introduce();
  return {.bytes = std::string(reinterpret_cast<const char*>(&own), sizeof own) +
                   transport_.endpoint().address()};
}

Status OfiLink::CheckAlike(const Introduction& theirs) const {
  const Introduction own = Introduce();
  if (theirs.provider != own.provider) {
    return Error(hcclInvalidUsage,
                 "this rank uses libfabric's provider %s, and the peer %s; set FI_PROVIDER alike",
                 own.provider.data(), theirs.provider.data());
  }
  if (theirs.address_format != own.address_format) {
    return Error(hcclInvalidUsage,
                 "the peer's address is of another kind; set HCCL_SOCKET_FAMILY alike");
  }
  if (theirs.lanes != own.lanes || theirs.slots != own.slots ||
      theirs.slot_bytes != own.slot_bytes) {
    return Error(hcclRemoteError, "the peer's link has another shape");
  }
  return OkStatus();
}

Status OfiLink::Accept(const Greeting& peer) {
  if (broken()) return health_;
  Introduction theirs{};
  if (peer.bytes.size() > sizeof theirs) std::memcpy(&theirs, peer.bytes.data(), sizeof theirs);
  if (theirs.provider.front() == '\0' || theirs.provider.back() != '\0') {
    return Error(hcclRemoteError, "the peer's greeting is not that of a libfabric link");
  }
  HCCL_RETURN_IF_ERROR(CheckAlike(theirs));
  HCCL_ASSIGN_OR_RETURN(peer_, transport_.endpoint().Resolve(peer.bytes.substr(sizeof theirs)));
  id_at_peer_ = theirs.link;
  peer_needs_bell_ = theirs.needs_bell != 0;
  // Providers connect on the first attempt to send, and some need the peer's help. The answerer
  // makes that attempt now, since the dialer is about to call here too.
  if (dialer_) {
    transport_.Poll();
  } else {
    lanes_.front()->SendReceipt();
  }
  return health_;
}

Status OfiLink::Start(Fd socket) {
  if (broken()) return health_;
  HCCL_RETURN_IF_ERROR(transport_.Watch(socket.get(), id_));
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);  // It need not be TCP.
  socket_ = std::move(socket);
  ScheduleFlush();
  return OkStatus();
}

Status OfiLink::health() {
  CheckSocket();
  return health_;
}

bool OfiLink::Delivered() {
  transport_.Poll();
  bool confirmed = true;
  bool settled = !at_work();
  for (const auto& lane : lanes_) {
    confirmed &= lane->Confirm();
    settled &= lane->settled();
  }
  transport_.Flush();
  if (confirmed || !settled) return settled;
  if (!unconfirmed_since_) unconfirmed_since_ = Clock::now();
  return Clock::now() - *unconfirmed_since_ > kConfirmationWait;
}

void OfiLink::ScheduleFlush() {
  if (!std::exchange(flush_scheduled_, true)) transport_.ScheduleFlush(*this);
}

bool OfiLink::Flush() {
  bool done = true;
  if (socket_.valid()) {
    for (const auto& lane : lanes_) done &= broken() || lane->Transmit();
    if (std::exchange(bell_is_due_, false)) RingBell();
  }
  if (!done) {
    // A provider may go on asking to try again for ever, if it cannot connect.
    const auto patience = transport_.link_timeout();
    if (!refused_since_) refused_since_ = Clock::now();
    if (patience.count() > 0 && Clock::now() - *refused_since_ > patience) {
      if (transport_.fetched_frames().exhausted()) Break(transport_.fetched_frames().refusal());
      Break(Error(hcclRemoteError,
                  "nothing could be sent to the peer for %g s (HCCL_LINK_TIMEOUT); check that "
                  "HCCL_SOCKET_IFNAME or HCCL_IB_HCA names a network that reaches it",
                  std::chrono::duration<double>(patience).count()));
    }
  }
  flush_scheduled_ = !done && !broken();
  return !flush_scheduled_;
}

bool OfiLink::Send(Buffer* buffer, size_t bytes) {
  buffer->link = id_;
  // Never fi_inject: without a completion, nothing says that it needs no further call.
  return Posted("fi_send", fi_send(transport_.endpoint().get(), buffer->message, bytes,
                                   buffer->descriptor(), peer_, buffer));
}

bool OfiLink::Read(Buffer* context, Reference source, std::span<std::byte> destination,
                   void* descriptor) {
  context->link = id_;
  const bool posted =
      Posted("fi_read", fi_read(transport_.endpoint().get(), destination.data(), destination.size(),
                                descriptor, peer_, source.address, source.key, context));
  if (!posted) return false;
  bytes_read_ += destination.size();
  transport_.CountRead();
  return true;
}

bool OfiLink::Posted(const char* call, ssize_t result) {
  if (result == 0) {
    ++requests_;
    bell_is_due_ = peer_needs_bell_;
    refused_since_.reset();
    unconfirmed_since_.reset();
  } else if (result != -FI_EAGAIN) {
    Break(Error(hcclRemoteError, "%s",
                Check(transport_.endpoint().library(), call, result).message()));
  }
  return result == 0;
}

void OfiLink::FetchAll() {
  for (const auto& lane : lanes_) lane->FetchAll();
}

// Messages are taken even after a break: those that a peer sent before it closed may come later
// than the end of its socket.
void OfiLink::OnMessage(const Header& header, Buffer* buffer, size_t body_bytes) {
  if (trusted_) {
    const Status taken = header.lane < lanes_.size()
                             ? lanes_[header.lane]->OnMessage(header, buffer, body_bytes)
                             : Error(hcclRemoteError, "the peer sent a message for no lane");
    trusted_ = taken.ok();
    if (!trusted_) Break(taken);
  }
  if (!trusted_) buffer->GiveBack();
  if (messages_received_ == 0) transport_.NoteConnection();
  if (++messages_received_ % kMessagesBetweenSocketReads == 0 &&
      transport_.endpoint().wait_fd() < 0) {
    ReadSocket();
  }
}

void OfiLink::OnCompleted(Buffer* buffer, const Status& outcome) {
  --requests_;
  if (!std::exchange(has_completed_, true)) transport_.NoteConnection();
  const bool read = buffer->use == Buffer::Use::kRead;
  // The shm provider reads a peer's memory without its leave, even after it has closed the link and
  // put the memory to other use. So a read counts only if the peer is still there afterwards.
  if (read || !outcome.ok()) CheckSocket();
  if (!outcome.ok()) Break(outcome);
  lanes_[buffer->lane]->OnCompleted(buffer, read ? !broken() : outcome.ok());
  if (peer_needs_bell_ && !read) {
    bell_is_due_ = true;  // The first one may have come before the message.
    ScheduleFlush();
  }
}

void OfiLink::CheckSocket() {
  pollfd entry{.fd = socket_.get(), .events = POLLRDHUP};
  if (socket_.valid() && poll(&entry, 1, 0) > 0) Break(PeerClosed());
}

void OfiLink::ReadSocket() {
  std::array<char, 4096> bells;
  while (socket_.valid()) {
    const ssize_t count = recv(socket_.get(), bells.data(), bells.size(), MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) Break(PeerClosed());
    if (count < std::ssize(bells)) return;
  }
}

void OfiLink::RingBell() {
  // If the socket is full, the peer has bells enough.
  if (peer_needs_bell_ && socket_.valid()) send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool OfiLink::has_buffers_on_the_way() const {
  return !broken() &&
         (requests_ > 0 || std::any_of(lanes_.begin(), lanes_.end(), [](const auto& lane) {
            return lane->has_buffers_on_the_way();
          }));
}

void OfiLink::LetGoOfMemory() {
  for (const auto& lane : lanes_) lane->LetGoOfMemory();
}

void OfiLink::Break(const Status& cause) {
  if (broken()) return;
  health_ = WithContext(cause, transport_.name());
  if (socket_.valid()) transport_.StopWatching(socket_.get());
  socket_.Close();
}

}  // namespace hccl::ofi
