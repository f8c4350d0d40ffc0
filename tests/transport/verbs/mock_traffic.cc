// The mock's data path: posting, carrying requests out, and completing them.
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "transport/verbs/mock_state.h"

namespace hccl::verbs::mock {
namespace {

std::byte* Pointer(uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool Permits(const ibv_pd* domain, const ibv_sge& piece, int access) {
  const auto found = TheFabric().regions.find(piece.lkey);
  if (found == TheFabric().regions.end()) return false;
  const Region& region = *found->second;
  const auto start = reinterpret_cast<uintptr_t>(region.addr);
  return region.pd == domain && (region.access & access) == access && piece.addr >= start &&
         piece.addr + piece.length <= start + region.length;
}

// The user's regions are those that peers may read and the NIC may write, or that of all memory.
void CountIfBuffered(const QueuePair& owner, const ibv_sge& piece) {
  if (!Permits(owner.pd, piece, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_LOCAL_WRITE) &&
      !Permits(owner.pd, piece, IBV_ACCESS_ON_DEMAND)) {
    owner.owner().counters.buffered_bytes += piece.length;
  }
}

bool PermitsLocally(const ibv_pd* domain, const ibv_sge& piece, int access) {
  return Require(piece.length == 0 || Permits(domain, piece, access),
                 "local memory is outside its region, or has the wrong key");
}

// Null unless the piece is in a GPU's memory.
const Region* GpuRegionOf(const ibv_sge& piece) {
  const auto found = TheFabric().regions.find(piece.lkey);
  return found != TheFabric().regions.end() && !found->second->mapping.empty() ? found->second
                                                                               : nullptr;
}

std::byte* DataOf(const Region& on_gpu, uint64_t address) {
  return on_gpu.mapping.last(on_gpu.length).data() +
         (address - reinterpret_cast<uintptr_t>(on_gpu.addr));
}

const std::byte* Load(const ibv_sge& piece) {
  const Region* region = GpuRegionOf(piece);
  if (region == nullptr) return Pointer(piece.addr);
  std::erase_if(TheFabric().unflushed, [&](const auto& each) {
    const auto& [address, write] = each;
    if (write.region == region) std::ranges::copy(write.bytes, DataOf(*region, address));
    return write.region == region;
  });
  return DataOf(*region, piece.addr);
}

void Store(const ibv_sge& piece, const std::byte* bytes) {
  if (const Region* region = GpuRegionOf(piece)) {
    TheFabric().unflushed[piece.addr] = {region, {bytes, bytes + piece.length}};
  } else {
    std::copy_n(bytes, piece.length, Pointer(piece.addr));
  }
}

void Complete(ibv_cq* base, CompletionQueue::Entry entry, bool solicited) {
  using Armed = CompletionQueue::Armed;
  auto& queue = *static_cast<CompletionQueue*>(base);
  ibv_wc& completion = entry.completion;
  if (completion.status != IBV_WC_SUCCESS) {
    completion.opcode = entry.frees_up_to == 0 ? IBV_WC_RDMA_READ : IBV_WC_RECV;
    completion.byte_len = completion.imm_data = completion.wc_flags = ~0U;
    solicited = true;
  }
  if (!Require(std::ssize(queue.entries) < queue.cqe, "a completion queue overflowed")) return;
  queue.entries.push_back(entry);
  ++TheFabric().completions;
  ++static_cast<Context*>(base->context)->owner().counters.completions;
  if (queue.armed == Armed::kForAny || (queue.armed == Armed::kForSolicited && solicited)) {
    queue.armed = Armed::kNo;
    static_cast<Channel*>(queue.channel)->events.push_back(&queue);
    eventfd_write(queue.channel->fd, 1);
  }
}

void FinishReceive(QueuePair& queue_pair, ibv_wc completion, bool solicited) {
  completion.wr_id = queue_pair.filling->id;
  completion.qp_num = queue_pair.qp_num;
  queue_pair.filling.reset();
  Complete(queue_pair.recv_cq, {completion, 0}, solicited);
}

ibv_sge RemotePieceOf(const Request& request) {
  return {request.work.wr.rdma.remote_addr, request.piece.length, ~request.work.wr.rdma.rkey};
}

// A peer that refuses goes into the error state.
bool Grants(QueuePair& peer, const ibv_sge& piece, int access) {
  if ((peer.initial.qp_access_flags & access) != 0 && Permits(peer.pd, piece, access)) return true;
  EnterErrorState(peer);
  Raise(*static_cast<Context*>(peer.context), {{.qp = &peer}, IBV_EVENT_QP_ACCESS_ERR});
  return false;
}

ibv_wc_status Write(QueuePair& queue_pair, QueuePair& peer, const Request& request) {
  if (!PermitsLocally(queue_pair.pd, request.piece, 0)) return IBV_WC_LOC_PROT_ERR;
  const ibv_sge target = RemotePieceOf(request);
  if (!Grants(peer, target, IBV_ACCESS_REMOTE_WRITE)) return IBV_WC_REM_ACCESS_ERR;
  CountIfBuffered(queue_pair, request.piece);
  CountIfBuffered(peer, target);
  if (TheFabric().at_once) return IBV_WC_SUCCESS;
  if (GpuRegionOf(request.piece) != nullptr) {
    queue_pair.owner().counters.gpu_served_bytes += target.length;
  }
  if (GpuRegionOf(target) != nullptr) peer.owner().counters.gpu_uploaded_bytes += target.length;
  Store(target, Load(request.piece));
  return IBV_WC_SUCCESS;
}

ibv_wc_status Read(QueuePair& queue_pair, QueuePair& peer, const Request& request) {
  if (!PermitsLocally(queue_pair.pd, request.piece, IBV_ACCESS_LOCAL_WRITE)) {
    return IBV_WC_LOC_PROT_ERR;
  }
  const ibv_sge source = RemotePieceOf(request);
  if (!Grants(peer, source, IBV_ACCESS_REMOTE_READ)) return IBV_WC_REM_ACCESS_ERR;
  CountIfBuffered(queue_pair, request.piece);
  CountIfBuffered(peer, source);
  if (TheFabric().at_once) return IBV_WC_SUCCESS;
  if (&peer == &queue_pair && peer.owner().spec.drops_flushes) return IBV_WC_SUCCESS;
  if (GpuRegionOf(request.piece) != nullptr) {
    queue_pair.owner().counters.gpu_fetched_bytes += source.length;
  }
  if (GpuRegionOf(source) != nullptr && &peer != &queue_pair) {
    peer.owner().counters.gpu_served_bytes += source.length;
  }
  Store(request.piece, Load(source));
  return IBV_WC_SUCCESS;
}

// The second half of a send. The first took a buffer from the peer's receive queue.
ibv_wc_status Deliver(QueuePair& queue_pair, QueuePair& peer, const Request& request) {
  const bool is_inline = (request.work.send_flags & IBV_SEND_INLINE) != 0;
  if (!is_inline && !PermitsLocally(queue_pair.pd, request.piece, 0)) return IBV_WC_LOC_PROT_ERR;
  const ibv_sge room = peer.filling->piece;
  const uint32_t size = request.piece.length;
  if (!Require(size <= room.length, "a message is larger than the receive buffer") ||
      !PermitsLocally(peer.pd, room, IBV_ACCESS_LOCAL_WRITE)) {
    EnterErrorState(peer);
    return IBV_WC_REM_INV_REQ_ERR;
  }
  std::copy_n(is_inline ? request.inline_bytes.data() : Pointer(request.piece.addr), size,
              Pointer(room.addr));
  const ibv_wc completion{.opcode = IBV_WC_RECV, .byte_len = size};
  if (const auto corrupt = std::exchange(TheFabric().corrupt, nullptr)) {
    corrupt({Pointer(room.addr), size});
  }
  FinishReceive(peer, completion, (request.work.send_flags & IBV_SEND_SOLICITED) != 0);
  return IBV_WC_SUCCESS;
}

bool FlushOne(QueuePair& queue_pair) {
  if (queue_pair.filling) {
    FinishReceive(queue_pair, {.status = IBV_WC_WR_FLUSH_ERR}, false);
  } else if (!queue_pair.own_receives.empty()) {
    if (!queue_pair.owner().spec.hides_flushed_receives)
      queue_pair.filling = queue_pair.own_receives.front();
    queue_pair.own_receives.pop_front();
  } else if (std::exchange(queue_pair.last_receive_due, false)) {
    Raise(*static_cast<Context*>(queue_pair.context),
          {{.qp = &queue_pair}, IBV_EVENT_QP_LAST_WQE_REACHED});
  } else if (!queue_pair.requests.empty()) {
    FinishRequest(queue_pair, IBV_WC_WR_FLUSH_ERR);
  } else {
    return false;
  }
  return true;
}

// Takes the queue pair one small step on, and returns whether it could.
bool Step(QueuePair& queue_pair) {
  if (queue_pair.state == IBV_QPS_ERR) return FlushOne(queue_pair);
  if (queue_pair.requests.empty()) return false;
  const Request& request = queue_pair.requests.front();
  QueuePair* peer = PeerOf(queue_pair);
  if (peer == &queue_pair && request.work.opcode == IBV_WR_RDMA_READ) {
    queue_pair.owner().cut |= std::exchange(queue_pair.owner().cut_at_flush, false);
  }
  const uint32_t packet = std::min(request.piece.length, 128U << queue_pair.receiving.path_mtu);
  if (peer == nullptr ||
      packet > std::min(queue_pair.owner().spec.switch_mtu, peer->owner().spec.switch_mtu)) {
    FinishRequest(queue_pair, IBV_WC_RETRY_EXC_ERR);
  } else if (queue_pair.owner().cut || peer->owner().cut) {
    if (request.work.opcode == IBV_WR_RDMA_READ) {
      const Region* on_gpu = GpuRegionOf(request.piece);
      std::fill_n(
          on_gpu != nullptr ? DataOf(*on_gpu, request.piece.addr) : Pointer(request.piece.addr),
          request.piece.length / 2, std::byte{0xee});
    } else if (request.work.opcode == IBV_WR_RDMA_WRITE) {
      const std::byte* const bytes = Load(request.piece);
      TheFabric().delayed_writes.push_back(
          {peer->qp_num, RemotePieceOf(request), {bytes, bytes + request.piece.length}});
    } else if (peer->filling) {
      Deliver(queue_pair, *peer, request);
    }
    FinishRequest(queue_pair, IBV_WC_RETRY_EXC_ERR);
  } else if (request.work.opcode != IBV_WR_SEND || peer->filling) {
    FinishRequest(queue_pair, CarryOut(queue_pair, *peer, request));
  } else if (!TakeReceive(queue_pair, *peer)) {
    if (queue_pair.sending.rnr_retry == 7) return false;
    FinishRequest(queue_pair, IBV_WC_RNR_RETRY_EXC_ERR);
  }
  return true;
}

bool StepAll() {
  if (TheFabric().timed) return false;
  bool moved = false;
  std::erase_if(TheFabric().busy, [&](uint32_t number) {
    const auto found = TheFabric().queue_pairs.find(number);
    if (found == TheFabric().queue_pairs.end()) return true;
    const bool stepped = Step(*found->second);
    moved |= stepped;
    return !stepped && found->second->requests.empty();
  });
  return moved;
}

// Carries out what no poll gets to, as a device does while its host sleeps.
class Background {
 public:
  ~Background() {
    {
      const auto lock = Lock();
      stopping_ = true;
    }
    TheFabric().work_posted.notify_one();
    thread_.join();
  }

 private:
  void Run() {
    auto lock = Lock();
    while (!stopping_) {
      while (!TheFabric().held && StepAll()) continue;
      TheFabric().work_posted.wait(lock);
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      lock.lock();
    }
  }

  bool stopping_ = false;
  std::thread thread_{[this] { Run(); }};
};

void WakeBackground() {
  if (TheFabric().at_once || TheFabric().timed) return;
  static Background background;
  TheFabric().work_posted.notify_one();
}

bool MayPost(const QueuePair& queue_pair, const ibv_send_wr& work) {
  const uint32_t size = work.num_sge == 0 ? 0 : work.sg_list->length;
  const bool is_send = work.opcode == IBV_WR_SEND;
  return Require(queue_pair.state == IBV_QPS_RTS || queue_pair.state == IBV_QPS_ERR,
                 "the queue pair is not ready to send") &&
         Require(is_send || work.opcode == IBV_WR_RDMA_READ || work.opcode == IBV_WR_RDMA_WRITE,
                 "the mock lacks this opcode") &&
         Require(queue_pair.posted - queue_pair.freed < queue_pair.capacity.max_send_wr,
                 "a send queue overflowed") &&
         Require(work.num_sge <= static_cast<int>(queue_pair.capacity.max_send_sge) &&
                     (work.num_sge == 0 || size > 0),
                 "too many pieces, or an empty one") &&
         Require(size <= queue_pair.port().max_message, "a message exceeds max_msg_sz") &&
         Require((work.send_flags & IBV_SEND_INLINE) == 0 ||
                     (is_send && size <= queue_pair.capacity.max_inline_data),
                 "the inline limit was exceeded");
}

int PostSend(ibv_qp* base, ibv_send_wr* work, ibv_send_wr** refused) {
  const auto lock = Lock();
  auto& queue_pair = *static_cast<QueuePair*>(base);
  Counters& counters = queue_pair.owner().counters;
  ++counters.posts;
  WakeBackground();
  for (const ibv_send_wr* const first = work; work != nullptr; work = work->next) {
    *refused = work;
    if (!MayPost(queue_pair, *work) ||
        !Require(
            work == first || work->num_sge > 0 || queue_pair.owner().spec.chains_empty_requests,
            "an empty request gets the length of the one before it")) {
      return EINVAL;
    }
    Request request{.work = *work,
                    .piece = work->num_sge == 0 ? ibv_sge{} : *work->sg_list,
                    .place = ++queue_pair.posted};
    const bool is_read = work->opcode == IBV_WR_RDMA_READ;
    ++(is_read ? counters.reads : work->opcode == IBV_WR_SEND ? counters.sends : counters.writes);
    (is_read ? counters.read_bytes : counters.sent_bytes) += request.piece.length;
    if ((work->send_flags & IBV_SEND_SIGNALED) != 0) ++counters.signalled;
    if ((work->send_flags & IBV_SEND_INLINE) != 0) {
      ++counters.inline_sends;
      const std::byte* source = Pointer(request.piece.addr);
      request.inline_bytes.assign(source, source + request.piece.length);
    }
    queue_pair.requests.push_back(std::move(request));
    if (TheFabric().timed) TransmitInTime(queue_pair, queue_pair.requests.back());
  }
  while (TheFabric().at_once && Step(queue_pair)) continue;
  if (!queue_pair.requests.empty() || base->state == IBV_QPS_ERR)
    TheFabric().busy.insert(base->qp_num);
  return 0;
}

int AddReceives(std::deque<Receive>& receives, size_t capacity, ibv_recv_wr* work,
                ibv_recv_wr** refused) {
  const size_t most_searched = TheFabric().at_once ? 0 : 256;
  WakeBackground();
  for (; work != nullptr; work = work->next) {
    *refused = work;
    const auto same = [&](const Receive& other) { return other.piece.addr == work->sg_list->addr; };
    if (!Require(receives.size() < capacity, "a receive queue overflowed") ||
        !Require(receives.size() > most_searched || std::ranges::none_of(receives, same),
                 "a receive buffer was posted twice")) {
      return ENOMEM;
    }
    receives.push_back({work->wr_id, *work->sg_list});
  }
  return 0;
}

int PostSharedReceive(ibv_srq* base, ibv_recv_wr* work, ibv_recv_wr** refused) {
  const auto lock = Lock();
  auto& queue = *static_cast<ReceiveQueue*>(base);
  return AddReceives(queue.receives, queue.capacity, work, refused);
}

int PostOwnReceive(ibv_qp* base, ibv_recv_wr* work, ibv_recv_wr** refused) {
  const auto lock = Lock();
  auto& queue_pair = *static_cast<QueuePair*>(base);
  if (!Require(base->srq == nullptr && base->state != IBV_QPS_RESET,
               "the queue pair takes no receives")) {
    return EINVAL;
  }
  if (base->state == IBV_QPS_ERR) TheFabric().busy.insert(base->qp_num);
  return AddReceives(queue_pair.own_receives, queue_pair.capacity.max_recv_wr, work, refused);
}

int PollCompletions(ibv_cq* base, int most, ibv_wc* completions) {
  const auto lock = Lock();
  auto& entries = static_cast<CompletionQueue*>(base)->entries;
  int count = 0;
  for (; count < most && !entries.empty(); entries.pop_front()) {
    const auto& [completion, frees_up_to] = entries.front();
    if (frees_up_to != 0) TheFabric().queue_pairs.at(completion.qp_num)->freed = frees_up_to;
    completions[count++] = completion;
  }
  // Afterwards, so that completions often come just too late for the caller.
  if (!TheFabric().held) StepAll();
  return count;
}

int RequestNotice(ibv_cq* base, int solicited_only) {
  using Armed = CompletionQueue::Armed;
  const auto lock = Lock();
  Armed& armed = static_cast<CompletionQueue*>(base)->armed;
  armed = std::max(armed, solicited_only != 0 ? Armed::kForSolicited : Armed::kForAny);
  return 0;
}

}  // namespace

void FinishRequest(QueuePair& queue_pair, ibv_wc_status status) {
  const Request& request = queue_pair.requests.front();
  if (status != IBV_WC_SUCCESS || (request.work.send_flags & IBV_SEND_SIGNALED) != 0) {
    const ibv_wc completion{
        .wr_id = request.work.wr_id,
        .status = status,
        .opcode = request.work.opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ : IBV_WC_SEND,
        .qp_num = queue_pair.qp_num};
    Complete(queue_pair.send_cq, {completion, request.place}, false);
  }
  queue_pair.requests.pop_front();
  if (status != IBV_WC_SUCCESS) EnterErrorState(queue_pair);
}

QueuePair* PeerOf(const QueuePair& queue_pair) {
  const auto found = TheFabric().queue_pairs.find(queue_pair.receiving.dest_qp_num);
  if (found == TheFabric().queue_pairs.end()) return nullptr;
  QueuePair& peer = *found->second;
  if ((peer.state != IBV_QPS_RTR && peer.state != IBV_QPS_RTS) ||
      peer.owner().spec.network != queue_pair.owner().spec.network ||
      peer.receiving.dest_qp_num != queue_pair.qp_num ||
      peer.receiving.rq_psn != queue_pair.sending.sq_psn) {
    return nullptr;
  }
  const ibv_ah_attr& route = queue_pair.receiving.ah_attr;
  const bool gid_matches =
      std::any_of(peer.port().gids.begin(), peer.port().gids.end(), [&](const auto& entry) {
        return std::memcmp(ParseGid(entry.second.address).raw, route.grh.dgid.raw, 16) == 0;
      });
  const bool addressed = route.dlid == peer.port().lid &&
                         (route.is_global != 0 ? gid_matches : !peer.port().needs_global_route);
  const bool agreed =
      Require(queue_pair.receiving.path_mtu == peer.receiving.path_mtu, "the ends' MTUs differ") &&
      Require(queue_pair.sending.max_rd_atomic <= peer.receiving.max_dest_rd_atomic,
              "more reads are allowed than the peer serves");
  const uint16_t key = queue_pair.port().partition_keys.at(queue_pair.initial.pkey_index);
  const uint16_t peers_key = peer.port().partition_keys.at(peer.initial.pkey_index);
  const bool admitted = (key & 0x7fff) == (peers_key & 0x7fff) && (key | peers_key) >= 0x8000;
  return addressed && agreed && admitted ? &peer : nullptr;
}

bool TakeReceive(QueuePair& queue_pair, QueuePair& peer) {
  if (peer.receives().empty()) {
    ++queue_pair.owner().counters.not_ready;
    return false;
  }
  peer.filling = peer.receives().front();
  peer.receives().pop_front();
  return true;
}

ibv_wc_status CarryOut(QueuePair& queue_pair, QueuePair& peer, const Request& request) {
  if (request.work.opcode == IBV_WR_RDMA_READ) return Read(queue_pair, peer, request);
  if (request.work.opcode == IBV_WR_RDMA_WRITE) return Write(queue_pair, peer, request);
  return Deliver(queue_pair, peer, request);
}

Fabric& TheFabric() {
  static Fabric fabric;
  return fabric;
}

void InstallDataPath(ibv_context_ops& operations) {
  operations.post_send = PostSend;
  operations.post_srq_recv = PostSharedReceive;
  operations.post_recv = PostOwnReceive;
  operations.poll_cq = PollCompletions;
  operations.req_notify_cq = RequestNotice;
}

void EnterErrorState(QueuePair& queue_pair) {
  if (queue_pair.state == IBV_QPS_ERR) return;
  queue_pair.state = IBV_QPS_ERR;
  TheFabric().busy.insert(queue_pair.qp_num);
  queue_pair.last_receive_due =
      queue_pair.srq != nullptr && queue_pair.owner().spec.reports_last_receive;
  WakeBackground();
}

void Raise(Context& context, const ibv_async_event& event) {
  context.events.push_back(event);
  eventfd_write(context.async_fd, 1);
}

void Hold(bool held) {
  const auto lock = Lock();
  TheFabric().held = held;
  WakeBackground();
}

void CompleteAtOnce() {
  const auto lock = Lock();
  TheFabric().at_once = true;
}

void RunAllRequests() {
  const auto lock = Lock();
  while (StepAll()) continue;
}

void DeliverDelayedWrites() {
  const auto lock = Lock();
  for (const DelayedWrite& write : std::exchange(TheFabric().delayed_writes, {})) {
    const auto to = TheFabric().queue_pairs.find(write.queue_pair);
    if (to != TheFabric().queue_pairs.end() && to->second->state != IBV_QPS_ERR &&
        Grants(*to->second, write.target, IBV_ACCESS_REMOTE_WRITE)) {
      Store(write.target, write.bytes.data());
    }
  }
}

void Tamper(std::function<void(std::span<std::byte>)> corrupt) {
  const auto lock = Lock();
  TheFabric().corrupt = std::move(corrupt);
}

}  // namespace hccl::verbs::mock
