#include "transport/ofi/link.h"

#include <poll.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "transport/ofi/transport.h"

namespace hccl::ofi {
namespace {

// A completed send should have reached the peer's host, but on TCP it may be in this host's socket.
// So closing waits for the peer's ack, or this long. Even an idle rank polls more often.
constexpr std::chrono::milliseconds kConfirmationWait{500};

}  // namespace

OfiLink::OfiLink(OfiTransport& transport, uint64_t id, int peer, bool dialer, rails::Choice choice)
    : NetworkLink(transport.context(), peer, dialer, std::move(choice), /*streams=*/1),
      transport_(transport),
      id_(id) {
  name_ = transport.name();
}

OfiLink::~OfiLink() {
  Log(LogLevel::kInfo, "a link of %s closes, having received %d messages and read %d bytes by RMA",
      name_, messages_received_, bytes_read_);
  Close();
  if (ExposesUserMemory()) transport_.RevokeMemory();
  while (!pending_.empty()) Abandon(*pending_.back());
  transport_.Forget(id_);
}

GreetingHeader OfiLink::OwnGreetingHeader() const {
  const fi_info& info = transport_.endpoint().info();
  GreetingHeader own{
      .link = id_, .address_format = info.addr_format, .needs_wakeup = transport_.needs_wakeup()};
  absl::string_view(info.fabric_attr->prov_name).copy(own.provider.data(), own.provider.size() - 1);
  return own;
}

Greeting OfiLink::greeting() const {
  size_t longest = 0;  // Addresses that are text may differ in length.
  for (const int nic : nics_)
    longest = std::max(longest, transport_.endpoint(nic).address().size());
  GreetingHeader own = OwnGreetingHeader();
  own.address_bytes = static_cast<uint16_t>(longest * nics_.size());
  std::string bytes(reinterpret_cast<const char*>(&own), sizeof own);
  for (const int nic : nics_) {
    const std::string& address = transport_.endpoint(nic).address();
    bytes.append(address).append(longest - address.size(), '\0');
  }
  return {.bytes = bytes + NetworkLink::greeting().bytes};
}

Status OfiLink::Accept(const Greeting& peer) {
  if (broken()) return health();
  const GreetingHeader own = OwnGreetingHeader();
  GreetingHeader theirs{};
  if (peer.bytes.size() > sizeof theirs) std::memcpy(&theirs, peer.bytes.data(), sizeof theirs);
  const size_t params_at = sizeof theirs + theirs.address_bytes;
  if (theirs.provider[0] == '\0' || theirs.provider.back() != '\0' ||
      peer.bytes.size() < params_at) {
    return Error(hcclRemoteError, "the peer's greeting is not that of a libfabric link");
  }
  if (theirs.provider != own.provider) {
    return Error(hcclInvalidUsage,
                 "this rank uses libfabric's provider %s, and the peer %s; set FI_PROVIDER alike",
                 own.provider.data(), theirs.provider.data());
  }
  if (theirs.address_format != own.address_format) {
    return Error(hcclInvalidUsage,
                 "the peer's address is of another kind; set HCCL_SOCKET_FAMILY alike");
  }
  HCCL_ASSIGN_OR_RETURN(rails::LinkParams params,
                        rails::Decode({peer.bytes.substr(params_at)}, params_.shape));
  HCCL_RETURN_IF_ERROR(bond_.PairRails(std::move(params.rails), /*streams=*/1));
  peer_addresses_ = peer.bytes.substr(sizeof theirs, theirs.address_bytes);
  id_at_peer_ = theirs.link;
  peer_needs_wakeup_ = theirs.needs_wakeup != 0;
  if (nics_.size() > 1 || bond_.peer_rails().size() > 1) {
    reads_end_ = !UsesSockets(transport_.endpoint().info());
    return OkStatus();
  }
  bond_.AssumeFirstPath(/*sole_path=*/false);
  HCCL_RETURN_IF_ERROR(OpenPath(0));
  // Providers connect on the first attempt to send, and some need the peer's help. The answerer
  // makes that attempt now, since the dialer is about to call here too.
  bond_.dialer() ? transport_.Poll() : SendSignal(SignalOn(0, Signal::Kind::kEcho));
  return broken() ? health() : paths_[0].fault;
}

Status OfiLink::health() {
  CheckSocket();
  return NetworkLink::health();
}

bool OfiLink::Delivered() {
  transport_.Poll();
  const bool confirmed = Confirm();
  const bool all_completed = AllCompleted() && !HasUnsent();
  // The probes tell a peer that makes no call from one whose frames are on a silent path.
  if (!confirmed && all_completed && !unconfirmed_since_) {
    unconfirmed_since_ = Clock::now();
    ScheduleProbes(Signal::Kind::kProbe);
  }
  transport_.Flush();
  if (confirmed || !all_completed) return all_completed;
  return unconfirmed_since_ && Clock::now() - *unconfirmed_since_ > kConfirmationWait &&
         std::ranges::none_of(paths_, [](const Path& path) { return bool{path.suspect_since}; });
}

Operation* OfiLink::Begin(int path, Use use, size_t body_bytes, const network::Request& request) {
  if (!paths_[path].fault.ok()) return nullptr;
  network::Buffer buffer = AwaitBuffer(transport_.PoolFor(body_bytes));
  if (buffer == nullptr) return nullptr;
  Operation& operation = Operation::Begin(std::move(buffer), use);
  operation.envelope.path = IdOf(path);
  operation.request = request;
  operation.link = this;
  return &operation;
}

// Returns whether the provider has taken the operation, and ends it if not.
bool OfiLink::Track(Operation& operation, const char* call, ssize_t result) {
  Path& path = paths_[operation.envelope.path.index];
  if (result != 0) {
    was_refused_ |= bond_.IsUp(operation.envelope.path.index);
    NoteConnectionState(/*works=*/false);
    if (result != -FI_EAGAIN) path.fault = Check(transport_.endpoint().library(), call, result);
    operation.End();
    return false;
  }
  pending_.push_back(&operation);
  refused_since_.reset();
  if (operation.request.kind == network::Request::Kind::kFrame) unconfirmed_since_.reset();
  // A notice wakes nobody, because the peer needs it only once it sends again. For all the other
  // requests of a Flush, FlushPaths sends one wake-up.
  if (operation.use == Use::kSleepNotice) return true;
  wakeup_is_due_ = true;
  if (peer_needs_wakeup_ && !phases_.peer_may_sleep()) transport_.LookForSleepNotices();
  return true;
}

OfiLink::Posted OfiLink::Send(int path, const network::Header& header,
                              std::span<const std::byte> body, const network::Request& request) {
  if (!Post(path, Use::kSend, header, body, request)) return Posted::kNoRoom;
  ++paths_[path].sent;
  return Posted::kPending;
}

bool OfiLink::Post(int path, Use use, const network::Header& header,
                   std::span<const std::byte> body, const network::Request& request) {
  Operation* const operation = Begin(path, use, body.size(), request);
  if (operation == nullptr) return false;
  // An end that has not started could not send a sleep notice, so it does not say that it is awake.
  const bool says_awake = use == Use::kSend && transport_.needs_wakeup() && started();
  operation->envelope.link = id_at_peer_;
  operation->envelope.phase = says_awake ? phases_.own_once_awake() : phases_.own();
  operation->envelope.header = header;
  std::ranges::copy(body, operation->body());
  // fi_inject is not used, because only a completion shows that a send needs no further progress.
  const int nic = paths_[path].nic;
  const ssize_t result =
      fi_send(transport_.endpoint(nic).get(), &operation->envelope, sizeof(Envelope) + body.size(),
              operation->DescriptorOn(nic), paths_[path].peer, operation);
  if (!Track(*operation, "fi_send", result)) return false;
  ++messages_sent_;
  if (says_awake && phases_.Wake()) {
    notice_is_due_ = false;
    // Another thread may be asleep, and must send a new notice before it sleeps on.
    transport_.WakeSleeper();
  }
  return true;
}

bool OfiLink::Read(int path, const network::Transfer& transfer, const network::Request& request) {
  Operation* const operation =
      Begin(path, transfer.region != nullptr ? Use::kReadIntoPlace : Use::kRead, 0, request);
  if (operation == nullptr) return false;
  const int nic = paths_[path].nic;
  const ssize_t result =
      fi_read(transport_.endpoint(nic).get(), transfer.local.data(), transfer.local.size(),
              std::bit_cast<void*>(transfer.local_key), paths_[path].peer, transfer.remote_address,
              transfer.remote_key, operation);
  if (!Track(*operation, "fi_read", result)) return false;
  bytes_read_ += transfer.local.size();
  transport_.CountRead(nic);
  return true;
}

bool OfiLink::FlushPaths() {
  if (broken()) return true;
  if (due_probes_) QueueProbes(*std::exchange(due_probes_, std::nullopt));
  std::erase_if(signals_, [this](const Signal& signal) { return SendSignal(signal); });
  if (const int path = notice_is_due_ ? ChoosePath(0) : -1; path >= 0) {
    notice_is_due_ = !SendSignal(SignalOn(path, Signal::Kind::kSleepNotice, messages_received_));
  }
  if (started() && std::exchange(wakeup_is_due_, false)) WakePeer();
  for (int path = 0; path < std::ssize(paths_); ++path) {
    if (const Status fault = paths_[path].fault; !fault.ok()) bond_.Fail(path, fault);
  }
  CheckForRefusals();
  return signals_.empty() && !notice_is_due_;
}

// A provider may go on asking to try again for ever, if it cannot connect.
void OfiLink::CheckForRefusals() {
  if (!std::exchange(was_refused_, false)) return refused_since_.reset();
  const auto timeout = context_.bonding.link_timeout;
  if (!refused_since_) refused_since_ = Clock::now();
  if (Clock::now() - *refused_since_ <= timeout) return;
  Break(Error(hcclRemoteError,
              "nothing could be sent to the peer for %g s (HCCL_LINK_TIMEOUT); check that "
              "HCCL_SOCKET_IFNAME or HCCL_IB_HCA names a network that reaches it",
              std::chrono::duration<double>(timeout).count()));
}

void OfiLink::Abandon(Operation& operation) {
  std::erase(pending_, &operation);
  operation.link = nullptr;
  if (operation.is_read()) {
    operation.abandoned_target = AbandonRead(operation.request);
  } else {
    OnCompleted(operation.request, /*succeeded=*/false);
  }
}

void OfiLink::ClosePath(int path) {
  for (size_t place = pending_.size(); place-- > 0;) {
    Operation& operation = *pending_[place];
    if (operation.envelope.path.index == path && operation.use != Use::kReadIntoPlace)
      Abandon(operation);
  }
  std::erase_if(signals_, [&](const Signal& signal) { return signal.path == path; });
  paths_[path] = {};
  notice_is_due_ = phases_.has_announced_sleep();  // The last notice may have been on that path.
}

// Messages are taken even after a break: those that a peer sent before it closed may come later
// than the end of its socket.
void OfiLink::OnReceived(const Envelope& envelope, std::span<const std::byte> body) {
  phases_.HearOfPeer(envelope.phase);
  if (messages_received_++ == 0) transport_.NoteConnection();
  if (envelope.header.kind != network::Kind::kFirstOfWire || body.size() < sizeof(Signal)) {
    if (Path* path = Find(envelope.path)) {
      ++path->received;
      path->suspect_since.reset();  // Its probe may only wait behind other bytes.
      AnswerProbe(*path);
    }
    return OnMessage(envelope.header, body);
  }
  Signal signal;
  std::memcpy(static_cast<void*>(&signal), body.data(), sizeof signal);
  if (signal.kind != Signal::Kind::kSleepNotice) return OnSignal(signal);
  // A read may need the peer's progress too.
  if (signal.number != messages_sent_ || has_pending_requests()) ScheduleWakeup();
}

void OfiLink::OnEnded(Operation& operation, const Status& outcome) {
  std::erase(pending_, &operation);
  if (!std::exchange(has_completed_, true)) transport_.NoteConnection();
  const bool is_read = operation.is_read();
  // The shm provider reads a peer's memory directly, even after the peer has closed the link and
  // reused the memory. So a read is valid only if the peer is still connected afterwards.
  if ((is_read && transport_.endpoint().reads_ignore_keys()) || !outcome.ok()) CheckSocket();
  NoteConnectionState(outcome.ok());
  OnCompleted(operation.request, outcome.ok() && !(is_read && broken()));
  if (Path* path = Find(operation.envelope.path)) {
    if (is_read) path->suspect_since.reset();
    if (!outcome.ok()) bond_.Fail(operation.envelope.path.index, outcome);
  }
  if (operation.use == Use::kSleepNotice) transport_.ExpectLateMessages();
  if (operation.use == Use::kSend) ScheduleWakeup();  // The first may have come before the message.
}

void OfiLink::CheckSocket() {
  pollfd entry{.fd = bond_.socket().get(), .events = POLLRDHUP};
  if (bond_.socket().valid() && poll(&entry, 1, 0) > 0) bond_.OnSocketReadable();
}

bool OfiLink::AnnounceSleep() {
  if (broken() || !phases_.Sleep()) return false;
  notice_is_due_ = true;
  ScheduleFlush();
  return true;
}

void OfiLink::ScheduleWakeup() {
  if (!must_wake_peer()) return;
  wakeup_is_due_ = true;
  ScheduleFlush();
}

void OfiLink::WakePeer() {
  if (must_wake_peer()) SendSignal({.kind = Signal::Kind::kWakeUp});
}

}  // namespace hccl::ofi
