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
// So closing waits for the peer's ack, or this long. Even an idle rank polls more often.
constexpr std::chrono::milliseconds kConfirmationWait{500};
// A rank that never sleeps would otherwise let wake-up bytes fill the socket and hide end-of-file.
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
  Stop(absl::AbortedError(""));  // A status without text is not allocated.
  if (std::ranges::any_of(lanes_, &OfiLane::exposes_memory)) transport_.RevokeMemory();
  transport_.Forget(id_);
}

GreetingHeader OfiLink::OwnGreetingHeader() const {
  const Endpoint& endpoint = transport_.endpoint();
  const LinkShape& shape = transport_.shape();
  GreetingHeader own{.link = id_,
                     .address_format = endpoint.info().addr_format,
                     .slot_bytes = static_cast<uint32_t>(shape.slot_bytes),
                     .lanes = static_cast<uint16_t>(shape.lanes),
                     .slots = static_cast<uint16_t>(shape.slots),
                     .needs_wakeup = endpoint.wait_fd() < 0};
  absl::string_view(endpoint.info().fabric_attr->prov_name)
      .copy(own.provider.data(), own.provider.size() - 1);
  return own;
}

Greeting OfiLink::greeting() const {
  const GreetingHeader own = OwnGreetingHeader();
  return {.bytes = std::string(reinterpret_cast<const char*>(&own), sizeof own) +
                   transport_.endpoint().address()};
}

Status OfiLink::CheckCompatible(const GreetingHeader& theirs) const {
  const GreetingHeader own = OwnGreetingHeader();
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
  GreetingHeader theirs{};
  if (peer.bytes.size() > sizeof theirs) std::memcpy(&theirs, peer.bytes.data(), sizeof theirs);
  if (theirs.provider.front() == '\0' || theirs.provider.back() != '\0') {
    return Error(hcclRemoteError, "the peer's greeting is not that of a libfabric link");
  }
  HCCL_RETURN_IF_ERROR(CheckCompatible(theirs));
  HCCL_ASSIGN_OR_RETURN(peer_, transport_.endpoint().Resolve(peer.bytes.substr(sizeof theirs)));
  id_at_peer_ = theirs.link;
  peer_needs_wakeup_ = theirs.needs_wakeup != 0;
  // Providers connect on the first attempt to send, and some need the peer's help. The answerer
  // makes that attempt now, since the dialer is about to call here too.
  if (dialer_) {
    transport_.Poll();
  } else {
    lanes_.front()->SendAck();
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
  bool all_completed = !has_pending_requests();
  for (const auto& lane : lanes_) {
    confirmed &= lane->Confirm();
    all_completed &= lane->AllCompleted();
  }
  transport_.Flush();
  if (confirmed || !all_completed) return all_completed;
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
    if (notice_is_due_) done &= broken() || SendSleepNotice();
    if (std::exchange(wakeup_is_due_, false)) WakePeer();
  }
  if (!done) {
    // A provider may go on asking to try again for ever, if it cannot connect.
    const auto timeout = transport_.link_timeout();
    if (!refused_since_) refused_since_ = Clock::now();
    if (timeout.count() > 0 && Clock::now() - *refused_since_ > timeout) {
      if (transport_.fetched_frames().exhausted()) Break(transport_.fetched_frames().refusal());
      Break(Error(hcclRemoteError,
                  "nothing could be sent to the peer for %g s (HCCL_LINK_TIMEOUT); check that "
                  "HCCL_SOCKET_IFNAME or HCCL_IB_HCA names a network that reaches it",
                  std::chrono::duration<double>(timeout).count()));
    }
  }
  flush_scheduled_ = !done && !broken();
  return !flush_scheduled_;
}

bool OfiLink::Send(Buffer* buffer, Header header, size_t body_bytes) {
  // An end that has not started could not send a sleep notice, so it does not say that it is awake.
  const bool says_awake = transport_.endpoint().wait_fd() < 0 && socket_.valid();
  header.phase = says_awake ? phases_.own_once_awake() : phases_.own();
  if (!Post(buffer, header, body_bytes)) return false;
  WakePeerForRequest();
  if (says_awake && phases_.Wake()) {
    notice_is_due_ = false;
    // Another thread may be asleep, and must send a new notice before it sleeps on.
    transport_.WakeSleeper();
  }
  return true;
}

bool OfiLink::Post(Buffer* buffer, Header header, size_t body_bytes) {
  header.link = id_at_peer_;
  std::memcpy(buffer->message, &header, sizeof header);
  buffer->link = id_;
  // fi_inject is not used, because only a completion shows that a send needs no further progress.
  const bool posted =
      Posted("fi_send", fi_send(transport_.endpoint().get(), buffer->message,
                                sizeof header + body_bytes, buffer->descriptor(), peer_, buffer));
  if (posted) ++messages_sent_;
  return posted;
}

bool OfiLink::AnnounceSleep() {
  if (broken() || !phases_.Sleep()) return false;
  notice_is_due_ = true;
  ScheduleFlush();
  return true;
}

// This wakes nobody, because the peer needs the notice only once it sends again.
bool OfiLink::SendSleepNotice() {
  Buffer* buffer = transport_.control_messages().Take();
  if (buffer == nullptr) return false;
  buffer->use = Buffer::Use::kSleepNotice;
  const Header header{.body = Body::kSleepNotice,
                      .phase = phases_.own(),
                      .number = static_cast<uint32_t>(messages_received_)};
  notice_is_due_ = !Post(buffer, header, 0);
  if (notice_is_due_) buffer->GiveBack();
  return !notice_is_due_;
}

void OfiLink::OnSleepNotice(const Header& header, Buffer* buffer) {
  buffer->GiveBack();
  // A read may need the peer's progress too.
  if (header.number != messages_sent_ || has_pending_requests()) ScheduleWakeup();
}

// Requests are posted within Flush, which then writes one byte for them all.
void OfiLink::WakePeerForRequest() {
  wakeup_is_due_ = true;
  if (peer_needs_wakeup_ && !phases_.peer_may_sleep()) transport_.LookForSleepNotices();
}

void OfiLink::ScheduleWakeup() {
  if (!must_wake_peer()) return;
  wakeup_is_due_ = true;
  ScheduleFlush();
}

bool OfiLink::Read(Buffer* context, Reference source, std::span<std::byte> destination,
                   void* descriptor) {
  context->link = id_;
  const bool posted =
      Posted("fi_read", fi_read(transport_.endpoint().get(), destination.data(), destination.size(),
                                descriptor, peer_, source.address, source.key, context));
  if (!posted) return false;
  WakePeerForRequest();
  bytes_read_ += destination.size();
  transport_.CountRead();
  return true;
}

bool OfiLink::Posted(const char* call, ssize_t result) {
  if (result == 0) {
    ++requests_;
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
  phases_.HearOfPeer(header.phase);
  if (trusted_ && header.body == Body::kSleepNotice) {
    OnSleepNotice(header, buffer);
  } else if (trusted_) {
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
  // The shm provider reads a peer's memory directly, even after the peer has closed the link and
  // reused the memory. So a read is valid only if the peer is still connected afterwards.
  if ((read && transport_.endpoint().reads_ignore_keys()) || !outcome.ok()) CheckSocket();
  if (!outcome.ok()) Break(outcome);
  if (buffer->use == Buffer::Use::kSleepNotice) {
    transport_.ExpectLateMessages();
    return buffer->GiveBack();
  }
  lanes_[buffer->lane]->OnCompleted(buffer, read ? !broken() : outcome.ok());
  if (!read) ScheduleWakeup();  // The first wake-up may have come before the message.
}

void OfiLink::CheckSocket() {
  pollfd entry{.fd = socket_.get(), .events = POLLRDHUP};
  if (socket_.valid() && poll(&entry, 1, 0) > 0) Break(PeerClosed());
}

void OfiLink::ReadSocket() {
  std::array<char, 4096> wakeups;
  while (socket_.valid()) {
    const ssize_t count = recv(socket_.get(), wakeups.data(), wakeups.size(), MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) Break(PeerClosed());
    if (count < std::ssize(wakeups)) return;
  }
}

void OfiLink::WakePeer() {
  // A full socket already holds enough wake-ups.
  if (must_wake_peer() && socket_.valid()) send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool OfiLink::has_buffers_in_flight() const {
  return !broken() && (requests_ > 0 ||
                       std::any_of(lanes_.begin(), lanes_.end(),
                                   [](const auto& lane) { return lane->has_buffers_in_flight(); }));
}

void OfiLink::ReleaseRegions() {
  for (const auto& lane : lanes_) lane->ReleaseRegions();
}

void OfiLink::Break(const Status& cause) {
  if (!broken()) Stop(WithContext(cause, transport_.name()));
}

void OfiLink::Stop(const Status& health) {
  if (broken()) return;
  health_ = health;
  transport_.StopWatching(socket_.get());
  socket_.Close();
}

}  // namespace hccl::ofi
