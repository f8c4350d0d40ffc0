#include "transport/verbs/queue_pair.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>

#include "base/process.h"

namespace hccl::verbs {
namespace {

// The limit cannot be queried, so each is tried in turn. Larger ones would bloat every request.
constexpr uint32_t kInlineSizes[] = {kSmallMessageBytes, 192, 128, 96, 64, 48, 0};
constexpr int kMostReads = 16;
constexpr uint32_t kPacketNumberMask = (1 << 24) - 1;
constexpr int kMostConnectors = 64;

// Soft-RoCE takes a count of 7 to mean for ever, and would never leave a dead rail.
constexpr int kMostRetries = 6;
// A peer that answers "not ready" is alive and has yet to poll. It is asked again every 0.64 ms,
// and HCCL_TIMEOUT decides for how long.
constexpr uint8_t kNotReadyDelay = 12;
constexpr uint8_t kNotReadyRetriesUnlimited = 7;

// Bounds on the two waits of draining. Older soft-RoCE never reports the last receive.
constexpr std::chrono::milliseconds kLastReceiveWait{5};
constexpr std::chrono::milliseconds kMarkerWait{200};

Endpoint EndpointOn(const Port& port, uint32_t number) {
  // Varied, so that late packets for an earlier owner of this number do not fit in.
  const auto first_packet = static_cast<uint32_t>(
      std::chrono::steady_clock::now().time_since_epoch().count() & kPacketNumberMask);
  return {.gid = port.gid.gid,
          .queue_pair = number,
          .first_packet = first_packet,
          .lid = port.attributes.lid,
          .mtu = static_cast<uint8_t>(port.attributes.active_mtu),
          .reads_served = static_cast<uint8_t>(std::min(port.limits.max_qp_rd_atom, kMostReads)),
          .needs_global_route = port.roce() || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0};
}

}  // namespace

StatusOr<std::unique_ptr<QueuePair>> QueuePair::Create(Device& device, VerbsLink& link, int path) {
  HCCL_RETURN_IF_ERROR(device.MakeRoom());
  const Library& library = device.hub().library;
  const unsigned access =
      IBV_ACCESS_REMOTE_READ | (path == kLoopback ? IBV_ACCESS_REMOTE_WRITE : 0);
  for (const uint32_t inline_bytes : kInlineSizes) {
    ibv_qp_init_attr wanted{.send_cq = device.completions(),
                            .recv_cq = device.completions(),
                            .srq = device.receive_queue(),
                            .cap = {.max_send_wr = device.send_queue_depth(),
                                    .max_send_sge = 1,
                                    .max_inline_data = inline_bytes},
                            .qp_type = IBV_QPT_RC};
    Owned<ibv_qp> made(library.create_qp(device.domain(), &wanted), {library.destroy_qp});
    if (made == nullptr) continue;
    std::unique_ptr<QueuePair> result(
        new QueuePair(device, link, path, std::move(made), wanted.cap.max_inline_data));
    HCCL_RETURN_IF_ERROR(result->Modify(
        {.qp_state = IBV_QPS_INIT, .qp_access_flags = access, .port_num = device.port().number},
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    HCCL_RETURN_IF_ERROR(device.RefillReceiveQueue());
    return result;
  }
  return PinningError("cannot create a queue pair");
}

QueuePair::QueuePair(Device& device, VerbsLink& link, int path, Owned<ibv_qp> queue_pair,
                     uint32_t inline_bytes)
    : device_(device),
      link_(link),
      path_(path),
      queue_pair_(std::move(queue_pair)),
      inline_bytes_(inline_bytes),
      own_(EndpointOn(device.port(), queue_pair_->qp_num)),
      gid_index_(static_cast<uint8_t>(device.port().gid.gid_index)),
      errands_(device.send_queue_depth()) {
  batch_.reserve(errands_.size());
  device_.Add(own_.queue_pair, *this);
}

QueuePair::~QueuePair() {
  JoinConnector();
  device_.Remove(own_.queue_pair);
}

// The flow label stays 0, so the kernel derives RoCE's UDP source port from the two queue pairs'
// numbers. That is what lets ECMP tell them apart.
ibv_ah_attr QueuePair::RouteTo(const Endpoint& peer) const {
  const Settings& settings = device_.hub().settings;
  ibv_ah_attr route{.dlid = peer.lid,
                    .sl = static_cast<uint8_t>(settings.ib_service_level),
                    .port_num = device_.port().number};
  if (own_.needs_global_route != 0 || peer.needs_global_route != 0 ||
      own_.gid.global.subnet_prefix != peer.gid.global.subnet_prefix) {
    route.is_global = 1;
    route.grh = {.dgid = peer.gid,
                 .sgid_index = gid_index_,
                 .hop_limit = 255,
                 .traffic_class = static_cast<uint8_t>(settings.ib_traffic_class)};
  }
  return route;
}

Status QueuePair::Connect(const Endpoint& peer) {
  if (peer.mtu < IBV_MTU_256 || peer.mtu > IBV_MTU_4096) {
    return Error(hcclRemoteError, "the peer's greeting has no valid MTU");
  }
  const Status receiving = Modify({.qp_state = IBV_QPS_RTR,
                                   .path_mtu = static_cast<ibv_mtu>(std::min(own_.mtu, peer.mtu)),
                                   .rq_psn = peer.first_packet & kPacketNumberMask,
                                   .dest_qp_num = peer.queue_pair,
                                   .ah_attr = RouteTo(peer),
                                   .max_dest_rd_atomic = own_.reads_served,
                                   .min_rnr_timer = kNotReadyDelay},
                                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (!receiving.ok()) {
    return WithContext(receiving,
                       FormatText("cannot reach %s from %s (see HCCL_IB_HCA and HCCL_IB_GID_INDEX)",
                                  FormatGid(peer.gid), FormatGid(own_.gid)));
  }
  connected_ = true;
  const Settings& settings = device_.hub().settings;
  const int reads = std::min<int>(device_.port().limits.max_qp_init_rd_atom, peer.reads_served);
  return Modify({.qp_state = IBV_QPS_RTS,
                 .sq_psn = own_.first_packet,
                 .max_rd_atomic = static_cast<uint8_t>(reads),
                 .timeout = static_cast<uint8_t>(settings.ib_timeout),
                 .retry_cnt = static_cast<uint8_t>(std::min(settings.ib_retries, kMostRetries)),
                 .rnr_retry = kNotReadyRetriesUnlimited},
                IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                    IBV_QP_RNR_RETRY);
}

std::optional<Status> QueuePair::PollConnection() {
  if (!peer_) return std::nullopt;
  if (connector_done_.load()) {
    JoinConnector();
    peer_.reset();
    return connection_;
  }
  if (connector_.joinable() || device_.hub().connecting >= kMostConnectors) return std::nullopt;
  StatusOr<std::thread> thread = StartThread("hccl-connect", [this, peer = *peer_] {
    connection_ = Connect(peer);
    connector_done_.store(true);
  });
  if (!thread.ok()) {
    peer_.reset();
    return thread.status();
  }
  connector_ = *std::move(thread);
  ++device_.hub().connecting;
  return std::nullopt;
}

void QueuePair::JoinConnector() {
  if (!connector_.joinable()) return;
  connector_.join();
  --device_.hub().connecting;
}

Status QueuePair::Modify(ibv_qp_attr attributes, int mask) {
  const int error =
      device_.hub().library.modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE | mask);
  return error == 0 ? OkStatus() : SystemError("ibv_modify_qp", error);
}

ibv_send_wr& QueuePair::Add(ibv_wr_opcode opcode, const ibv_sge& piece, const Errand& errand) {
  HCCL_CHECK(added_ - completed_ < errands_.size());
  errands_[added_++ % errands_.size()] = errand;
  Request& request = batch_.emplace_back();
  request.piece = piece;
  request.work.wr_id = added_ << 1 | 1;
  request.work.sg_list = &request.piece;
  request.work.num_sge = piece.length > 0 ? 1 : 0;  // Some devices read a length of 0 as 2 GiB.
  request.work.opcode = opcode;
  if (batch_.size() > 1) batch_[batch_.size() - 2].work.next = &request.work;
  // Only a completion frees places in the queue, so a full one must have some to come.
  if (added_ - last_signalled_ >= errands_.size() / 4) SignalLast();
  return request.work;
}

void QueuePair::SignalLast() {
  batch_.back().work.send_flags |= IBV_SEND_SIGNALED;
  last_signalled_ = added_;
  unsignalled_reads_ = 0;
}

ibv_send_wr& QueuePair::AddSend(Tag tag, const ibv_sge& piece, const Errand& errand) {
  ibv_send_wr& work = Add(IBV_WR_SEND_WITH_IMM, piece, errand);
  work.imm_data = std::bit_cast<uint32_t>(tag);
  has_sent_ |= tag.body != Body::kProbe;
  work.send_flags |= IBV_SEND_SOLICITED;  // Wakes a sleeping peer.
  return work;
}

bool QueuePair::SendSmall(Tag tag, std::span<const std::byte> message, Errand errand, bool needed) {
  ibv_sge piece{reinterpret_cast<uintptr_t>(message.data()), static_cast<uint32_t>(message.size())};
  if (message.size() <= inline_bytes_) {
    AddSend(tag, piece, errand).send_flags |= IBV_SEND_INLINE;
  } else {
    errand.staging = device_.hub().send_pool.Take(/*may_pass_budget=*/true);
    if (errand.staging == nullptr) return false;
    std::memcpy(errand.staging->message, message.data(), message.size());
    piece.addr = reinterpret_cast<uintptr_t>(errand.staging->message);
    piece.lkey = errand.staging->pinned->local_key(device_.index());
    AddSend(tag, piece, errand);
    batch_is_awaited_ = true;
  }
  if (needed) last_needed_ = added_;
  return true;
}

void QueuePair::SendBuffer(Tag tag, size_t message_bytes, const Errand& errand) {
  AddSend(tag,
          {reinterpret_cast<uintptr_t>(errand.buffer->message),
           static_cast<uint32_t>(message_bytes), errand.buffer->pinned->local_key(device_.index())},
          errand);
  last_needed_ = added_;
  batch_is_awaited_ = true;
}

void QueuePair::Read(uint64_t address, uint32_t remote_key, std::span<std::byte> destination,
                     const Pinned& pinned, const Errand& errand) {
  const ibv_sge piece{reinterpret_cast<uintptr_t>(destination.data()),
                      static_cast<uint32_t>(destination.size()), pinned.local_key(device_.index())};
  ++unsignalled_reads_;
  Add(IBV_WR_RDMA_READ, piece, errand).wr.rdma = {address, remote_key};
  batch_is_awaited_ = true;
  // Credits must come back while the rest of a window is still being read.
  if (unsignalled_reads_ >= device_.hub().shape.slots / 4) SignalLast();
}

void QueuePair::Write(std::span<const std::byte> source, const Pinned& pinned, uint64_t address,
                      uint32_t remote_key) {
  const ibv_sge piece{reinterpret_cast<uintptr_t>(source.data()),
                      static_cast<uint32_t>(source.size()), pinned.local_key(device_.index())};
  Add(IBV_WR_RDMA_WRITE, piece, {}).wr.rdma = {address, remote_key};
}

void QueuePair::Probe() {
  AddSend({.body = Body::kProbe}, {}, {});
  SignalLast();
}

void QueuePair::ProbeAtFullSize() {
  Hub& hub = device_.hub();
  Buffer* buffer = hub.send_pool.Take(/*may_pass_budget=*/true);
  if (buffer == nullptr) return Probe();
  const size_t bytes = std::min(size_t{128} << own_.mtu, sizeof(Header) + hub.body_bytes);
  std::memset(buffer->message, 0, bytes);
  AddSend({.body = Body::kProbe},
          {reinterpret_cast<uintptr_t>(buffer->message), static_cast<uint32_t>(bytes),
           buffer->pinned->local_key(device_.index())},
          {.staging = buffer});
  SignalLast();
}

Status QueuePair::Post() {
  if (batch_.empty()) return OkStatus();
  if (std::exchange(batch_is_awaited_, false)) SignalLast();
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(queue_pair_.get(), &batch_.front().work, &refused);
  batch_.clear();
  return error == 0 ? OkStatus() : SystemError("ibv_post_send", error);
}

void QueuePair::Complete(uint64_t id, absl::FunctionRef<void(const Errand&)> run) {
  while (completed_ < id >> 1) {
    const Errand& errand = errands_[completed_++ % errands_.size()];
    if (errand.staging != nullptr) device_.hub().send_pool.GiveBack(errand.staging);
    if (errand.kind != Errand::Kind::kNothing) run(errand);
  }
}

void QueuePair::Halt() {
  halted_ = true;
  peer_.reset();
  batch_.clear();
  // The peer uses no path before it is proved, so one that is being connected can wait.
  if (connector_.joinable()) return;
  // This is refused only by a device that has itself stopped.
  Modify({.qp_state = IBV_QPS_ERR}, 0).IgnoreError();
  drain_deadline_ = rails::Clock::now() + kLastReceiveWait;
}

// Destroying a queue pair may discard its completions, and with them the shared queue's buffers.
// So wait until it takes no more buffers, and then for a request that completes after the last.
bool QueuePair::Drain(rails::Clock::time_point now) {
  if (connector_.joinable()) {
    if (!connector_done_.load()) return false;
    JoinConnector();
    Halt();
  }
  if (!connected_) return true;
  if (marker_posted_) return quiet() || now > drain_deadline_;
  if (!last_receive_taken_ && now <= drain_deadline_) return false;
  marker_posted_ = true;
  drain_deadline_ = now + kMarkerWait;
  Probe();
  return !Post().ok();
}

}  // namespace hccl::verbs
