#include "transport/verbs/queue_pair.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>

#include "base/process.h"
#include "transport/verbs/address.h"

namespace hccl::verbs {
namespace {

// The inline limit cannot be queried, so each is tried in turn. Larger ones would bloat every WQE.
constexpr uint32_t kInlineSizes[] = {kSmallMessageBytes, 192, 128, 96, 64, 48, 0};
constexpr int kMostReads = 16;
constexpr uint32_t kPsnMask = (1 << 24) - 1;
constexpr int kMostConnectors = 64;

// Soft-RoCE takes a count of 7 to mean for ever, and would never leave a dead rail.
constexpr int kMostRetries = 6;
// A peer that answers with an RNR NAK is alive and has yet to poll. The send is retried every 0.08
// ms, and HCCL_TIMEOUT decides for how long.
constexpr uint8_t kMinRnrTimer = 6;
constexpr uint8_t kRnrRetryUnlimited = 7;

// These bound the two waits in Drain. Older soft-RoCE never raises IBV_EVENT_QP_LAST_WQE_REACHED.
constexpr std::chrono::milliseconds kLastReceiveWait{5};
constexpr std::chrono::milliseconds kMarkerWait{200};

Endpoint EndpointOn(const Port& port, uint32_t number) {
  // The first PSN varies, so that late packets for an earlier owner of this QP number are rejected.
  const auto first_psn =
      static_cast<uint32_t>(std::chrono::steady_clock::now().time_since_epoch().count() & kPsnMask);
  return {.gid = port.gid.gid,
          .queue_pair = number,
          .first_psn = first_psn,
          .lid = port.attributes.lid,
          .mtu = static_cast<uint8_t>(port.attributes.active_mtu),
          .reads_served = static_cast<uint8_t>(std::min(port.limits.max_qp_rd_atom, kMostReads)),
          .needs_global_route = port.roce() || (port.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0,
          .partition_key = port.partition.key};
}

}  // namespace

StatusOr<std::unique_ptr<QueuePair>> QueuePair::Create(Device& device, VerbsLink& link, int path) {
  HCCL_ASSIGN_OR_RETURN(const ibv_qp_init_attr usual, device.MakeRoom());
  const Library& library = device.common().library;
  const unsigned access =
      IBV_ACCESS_REMOTE_READ | (path == kLoopback ? IBV_ACCESS_REMOTE_WRITE : 0);
  for (const uint32_t inline_bytes : kInlineSizes) {
    ibv_qp_init_attr wanted = usual;
    wanted.cap.max_inline_data = inline_bytes;
    Owned<ibv_qp> made(library.create_qp(device.domain(), &wanted), {library.destroy_qp});
    if (made == nullptr) continue;
    std::unique_ptr<QueuePair> result(
        new QueuePair(device, link, path, std::move(made), wanted.cap.max_inline_data));
    HCCL_RETURN_IF_ERROR(result->Modify({.qp_state = IBV_QPS_INIT,
                                         .qp_access_flags = access,
                                         .pkey_index = device.port().partition.index,
                                         .port_num = device.port().number},
                                        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    HCCL_RETURN_IF_ERROR(device.RefillReceiveQueue());
    // If it stayed without a buffer of its own, the links that work would break too.
    if (usual.srq == nullptr) HCCL_RETURN_IF_ERROR(device.CanReceive());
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
      // The event is raised only for a shared receive queue.
      last_receive_taken_(queue_pair_->srq == nullptr),
      contexts_(device.send_queue_depth()) {
  batch_.reserve(contexts_.size());
  device_.Add(*queue_pair_, *this);
}

QueuePair::~QueuePair() {
  JoinConnector();
  device_.Remove(*queue_pair_);
}

// The flow label stays 0, so the kernel derives RoCE's UDP source port from the two queue pairs'
// numbers. That is what lets ECMP tell them apart.
ibv_ah_attr QueuePair::RouteTo(const Endpoint& peer) const {
  const Settings& settings = device_.common().settings;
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
  if (!PartitionsMeet(own_.partition_key, peer.partition_key)) {
    return Error(hcclRemoteError,
                 "this port's partition key %#06x cannot reach the peer's %#06x (see HCCL_IB_PKEY)",
                 own_.partition_key, peer.partition_key);
  }
  const Status receiving = Modify({.qp_state = IBV_QPS_RTR,
                                   .path_mtu = static_cast<ibv_mtu>(std::min(own_.mtu, peer.mtu)),
                                   .rq_psn = peer.first_psn & kPsnMask,
                                   .dest_qp_num = peer.queue_pair,
                                   .ah_attr = RouteTo(peer),
                                   .max_dest_rd_atomic = own_.reads_served,
                                   .min_rnr_timer = kMinRnrTimer},
                                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (!receiving.ok()) {
    return WithContext(receiving,
                       FormatText("cannot reach %s from %s (see HCCL_IB_HCA and HCCL_IB_GID_INDEX)",
                                  FormatGid(peer.gid), FormatGid(own_.gid)));
  }
  connected_ = true;
  const Settings& settings = device_.common().settings;
  const int reads = std::min<int>(device_.port().limits.max_qp_init_rd_atom, peer.reads_served);
  return Modify({.qp_state = IBV_QPS_RTS,
                 .sq_psn = own_.first_psn,
                 .max_rd_atomic = static_cast<uint8_t>(reads),
                 .timeout = static_cast<uint8_t>(settings.ib_timeout),
                 .retry_cnt = static_cast<uint8_t>(std::min(settings.ib_retries, kMostRetries)),
                 .rnr_retry = kRnrRetryUnlimited},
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
  if (connector_.joinable() || device_.common().connecting >= kMostConnectors) return std::nullopt;
  StatusOr<std::thread> thread = StartThread("hccl-connect", [this, peer = *peer_] {
    connection_ = Connect(peer);
    connector_done_.store(true);
  });
  if (!thread.ok()) {
    peer_.reset();
    return thread.status();
  }
  connector_ = *std::move(thread);
  ++device_.common().connecting;
  return std::nullopt;
}

void QueuePair::JoinConnector() {
  if (!connector_.joinable()) return;
  connector_.join();
  --device_.common().connecting;
}

Status QueuePair::Modify(ibv_qp_attr attributes, int mask) {
  const int error =
      device_.common().library.modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE | mask);
  return error == 0 ? OkStatus() : SystemError("ibv_modify_qp", error);
}

ibv_send_wr& QueuePair::Add(ibv_wr_opcode opcode, const ibv_sge& piece, const WrContext& context) {
  HCCL_CHECK(added_ - completed_ < contexts_.size());
  contexts_[added_++ % contexts_.size()] = context;
  Request& request = batch_.emplace_back();
  request.piece = piece;
  request.work.wr_id = added_ << 1 | 1;
  request.work.sg_list = &request.piece;
  request.work.num_sge = piece.length > 0 ? 1 : 0;  // Some devices read a length of 0 as 2 GiB.
  request.work.opcode = opcode;
  if (batch_.size() > 1) batch_[batch_.size() - 2].work.next = &request.work;
  // Only a completion frees send-queue entries, so a full queue must hold signalled requests.
  if (added_ - last_signalled_ >= contexts_.size() / 4) SignalLast();
  return request.work;
}

void QueuePair::SignalLast() {
  batch_.back().work.send_flags |= IBV_SEND_SIGNALED;
  last_signalled_ = added_;
  unsignalled_reads_ = 0;
}

ibv_send_wr& QueuePair::AddSend(Tag tag, const ibv_sge& piece, const WrContext& context) {
  ibv_send_wr& work = Add(IBV_WR_SEND_WITH_IMM, piece, context);
  work.imm_data = std::bit_cast<uint32_t>(tag);
  has_sent_ |= tag.body != Body::kProbe;
  work.send_flags |= IBV_SEND_SOLICITED;  // Wakes a sleeping peer.
  return work;
}

bool QueuePair::SendSmall(Tag tag, std::span<const std::byte> message, WrContext context,
                          bool needed) {
  ibv_sge piece{reinterpret_cast<uintptr_t>(message.data()), static_cast<uint32_t>(message.size())};
  if (message.size() <= inline_bytes_) {
    AddSend(tag, piece, context).send_flags |= IBV_SEND_INLINE;
  } else {
    context.staging = device_.common().send_pool.Take(/*may_pass_budget=*/true);
    if (context.staging == nullptr) return false;
    std::memcpy(context.staging->message, message.data(), message.size());
    piece.addr = reinterpret_cast<uintptr_t>(context.staging->message);
    piece.lkey = context.staging->pinned->local_key(device_.index());
    AddSend(tag, piece, context);
    batch_is_awaited_ = true;
  }
  if (needed) last_needed_ = added_;
  return true;
}

void QueuePair::SendBuffer(Tag tag, size_t message_bytes, const WrContext& context) {
  AddSend(
      tag,
      {reinterpret_cast<uintptr_t>(context.buffer->message), static_cast<uint32_t>(message_bytes),
       context.buffer->pinned->local_key(device_.index())},
      context);
  last_needed_ = added_;
  batch_is_awaited_ = true;
}

void QueuePair::Read(uint64_t address, uint32_t remote_key, std::span<std::byte> destination,
                     const Pinned& pinned, const WrContext& context) {
  const ibv_sge piece{reinterpret_cast<uintptr_t>(destination.data()),
                      static_cast<uint32_t>(destination.size()), pinned.local_key(device_.index())};
  ++unsignalled_reads_;
  Add(IBV_WR_RDMA_READ, piece, context).wr.rdma = {address, remote_key};
  batch_is_awaited_ = true;
  // Credits must come back while the rest of a window is still being read.
  if (unsignalled_reads_ >= device_.common().shape.slots / 4) SignalLast();
}

void QueuePair::Write(std::span<const std::byte> source, const Pinned& pinned, uint64_t address,
                      uint32_t remote_key) {
  const ibv_sge piece{reinterpret_cast<uintptr_t>(source.data()),
                      static_cast<uint32_t>(source.size()), pinned.local_key(device_.index())};
  Add(IBV_WR_RDMA_WRITE, piece, {}).wr.rdma = {address, remote_key};
}

// In rdma-core 47 to 49, bnxt_re gives an empty request the length of the one before it in a chain.
void QueuePair::Probe() {
  static constexpr uint64_t kFiller = 0;
  if (inline_bytes_ >= sizeof kFiller) {
    SendSmall({.body = Body::kProbe}, std::as_bytes(std::span(&kFiller, 1)), {}, /*needed=*/false);
  } else {
    AddSend({.body = Body::kProbe}, {}, {});
  }
  SignalLast();
}

void QueuePair::ProbeAtFullSize() {
  CommonState& common = device_.common();
  Buffer* buffer = common.send_pool.Take(/*may_pass_budget=*/true);
  if (buffer == nullptr) return Probe();
  const size_t bytes = std::min(size_t{128} << own_.mtu, sizeof(Header) + common.body_bytes);
  std::memset(buffer->message, 0, bytes);
  AddSend({.body = Body::kProbe},
          {reinterpret_cast<uintptr_t>(buffer->message), static_cast<uint32_t>(bytes),
           buffer->pinned->local_key(device_.index())},
          {.staging = buffer});
  SignalLast();
}

int QueuePair::Post() {
  if (batch_.empty()) return 0;
  if (std::exchange(batch_is_awaited_, false)) SignalLast();
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(queue_pair_.get(), &batch_.front().work, &refused);
  batch_.clear();
  return error;
}

void QueuePair::Complete(uint64_t id, absl::FunctionRef<void(const WrContext&)> run) {
  while (completed_ < id >> 1) {
    const WrContext& context = contexts_[completed_++ % contexts_.size()];
    if (context.staging != nullptr) device_.common().send_pool.GiveBack(context.staging);
    if (context.kind != WrContext::Kind::kNothing) run(context);
  }
}

void QueuePair::Halt() {
  halted_ = true;
  peer_.reset();
  batch_.clear();
  // The peer uses no path before its probe, so one that is still connecting can be halted later.
  if (connector_.joinable()) return;
  // This is refused only by a device that has itself stopped.
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  device_.common().library.modify_qp(queue_pair_.get(), &attributes, IBV_QP_STATE);
  drain_deadline_ = rails::Clock::now() + kLastReceiveWait;
}

// Destroying a queue pair may discard its completions, and with them the SRQ's buffers. So this
// waits for the last-WQE event, and then posts a marker request that completes after the last
// receive.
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
  return Post() != 0;
}

}  // namespace hccl::verbs
