#include "transport/verbs/queue_pair.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>

#include "base/process.h"
#include "transport/verbs/address.h"
#include "transport/verbs/link.h"

namespace hccl::verbs {
namespace {

// The inline limit cannot be queried, so each is tried in turn.
constexpr uint32_t kInlineSizes[] = {QueuePair::kMostInlineBytes, 192, 128, 96, 64, 48, 0};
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
  constexpr unsigned kAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  for (const uint32_t inline_bytes : kInlineSizes) {
    ibv_qp_init_attr wanted = usual;
    wanted.cap.max_inline_data = inline_bytes;
    Owned<ibv_qp> made(library.create_qp(device.domain(), &wanted), {library.destroy_qp});
    if (made == nullptr) continue;
    std::unique_ptr<QueuePair> result(
        new QueuePair(device, link, path, std::move(made), wanted.cap.max_inline_data));
    HCCL_RETURN_IF_ERROR(result->Modify({.qp_state = IBV_QPS_INIT,
                                         .qp_access_flags = kAccess,
                                         .pkey_index = device.port().partition.index,
                                         .port_num = device.port().number},
                                        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    HCCL_RETURN_IF_ERROR(device.PostReceivesFor(*result->handle(), result->receives_));
    return result;
  }
  return PinningError("cannot create a queue pair");
}

QueuePair::QueuePair(Device& device, VerbsLink& link, int path, Owned<ibv_qp> queue_pair,
                     uint32_t inline_bytes)
    : device_(device),
      link_(link),
      path_(path),
      contexts_(device.send_queue_depth()),
      queue_pair_(std::move(queue_pair)),
      inline_bytes_(std::min(inline_bytes, kMostInlineBytes)),
      own_(EndpointOn(device.port(), queue_pair_->qp_num)),
      gid_index_(static_cast<uint8_t>(device.port().gid.gid_index)),
      // The event is raised only for a shared receive queue.
      last_receive_taken_(queue_pair_->srq == nullptr) {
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

QueuePair::WorkRequest& QueuePair::Add(ibv_wr_opcode opcode, const ibv_sge& piece,
                                       WrContext context) {
  HCCL_CHECK(added_ - completed_ < contexts_.size());
  contexts_[added_++ % contexts_.size()] = std::move(context);
  WorkRequest& request = batch_.emplace_back();
  request.piece = piece;
  request.work.wr_id = added_ << 1 | 1;
  request.work.sg_list = &request.piece;
  request.work.num_sge = piece.length > 0 ? 1 : 0;  // Some devices read a length of 0 as 2 GiB.
  request.work.opcode = opcode;
  if (batch_.size() > 1) batch_[batch_.size() - 2].work.next = &request.work;
  // Only a completion frees send-queue entries, so a full queue must hold signalled requests.
  if (added_ - last_signalled_ >= contexts_.size() / 4) SignalLast();
  return request;
}

void QueuePair::SignalLast() {
  batch_.back().work.send_flags |= IBV_SEND_SIGNALED;
  last_signalled_ = added_;
  unsignalled_transfers_ = 0;
}

// Credits must come back while the rest of a window is still on its way.
void QueuePair::CountTransfer() {
  batch_is_awaited_ = true;
  if (++unsignalled_transfers_ >= device_.common().network.shape.slots / 4) SignalLast();
}

std::byte* QueuePair::AddSend(size_t bytes, WrContext context) {
  const network::BufferPool::Slot* const buffer = context.message.get();
  WorkRequest& request =
      Add(IBV_WR_SEND, {.length = static_cast<uint32_t>(bytes)}, std::move(context));
  request.work.send_flags |= IBV_SEND_SOLICITED;  // Wakes a sleeping peer.
  std::byte* const data = buffer != nullptr ? buffer->data : request.inline_bytes.data();
  request.piece.addr = reinterpret_cast<uintptr_t>(data);
  if (buffer != nullptr) {
    request.piece.lkey = device_.LocalKeyOf(*buffer);
    batch_is_awaited_ = true;
  } else if (bytes > 0) {
    request.work.send_flags |= IBV_SEND_INLINE;
  }
  return data;
}

bool QueuePair::Send(const network::Header& header, std::span<const std::byte> body, bool needed,
                     const network::Transfer* write, const network::Request& request) {
  const size_t bytes = sizeof header + body.size();
  WrContext context = {write != nullptr ? WrContext::Kind::kRequest : WrContext::Kind::kNothing,
                       request};
  if (bytes > inline_bytes_) {
    context.message = link_.AwaitBuffer(device_.common().send_buffers);
    if (context.message == nullptr) return false;
  }
  if (write != nullptr) Write(*write);
  std::byte* const message = AddSend(bytes, std::move(context));
  std::memcpy(message, &header, sizeof header);
  std::ranges::copy(body, message + sizeof header);
  if (write != nullptr) CountTransfer();
  if (needed) last_needed_ = added_;
  return true;
}

void QueuePair::AddTransfer(ibv_wr_opcode opcode, const network::Transfer& transfer,
                            WrContext context) {
  const ibv_sge piece = {reinterpret_cast<uintptr_t>(transfer.local.data()),
                         static_cast<uint32_t>(transfer.local.size()),
                         static_cast<uint32_t>(transfer.local_key)};
  Add(opcode, piece, std::move(context)).work.wr.rdma = {
      transfer.remote_address, static_cast<uint32_t>(transfer.remote_key)};
}

void QueuePair::Read(const network::Transfer& transfer, WrContext context) {
  AddTransfer(IBV_WR_RDMA_READ, transfer, std::move(context));
  CountTransfer();
}

void QueuePair::Write(const network::Transfer& transfer) {
  AddTransfer(IBV_WR_RDMA_WRITE, transfer, {});
}

// In rdma-core 47 to 49, bnxt_re gives an empty request the length of the one before it in a chain.
void QueuePair::Probe() {
  AddSend(std::min(inline_bytes_, 8U), {});
  SignalLast();
}

void QueuePair::ProbeAtFullSize() {
  const network::BufferPool::Slot& filler = *device_.common().filler;
  const ibv_sge piece = {reinterpret_cast<uintptr_t>(filler.data), 128U << own_.mtu,
                         device_.LocalKeyOf(filler)};
  Add(IBV_WR_SEND, piece, {}).work.send_flags |= IBV_SEND_SOLICITED;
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
    WrContext& context = contexts_[completed_++ % contexts_.size()];
    context.message.reset();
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
