// Shows that the mock catches the mistakes that it is there to catch.
#include "transport/verbs/mock.h"

#include <poll.h>

#include <array>

#include "gtest/gtest-spi.h"
#include "gtest/gtest.h"

#define EXPECT_CAUGHT(statement, rule) EXPECT_NONFATAL_FAILURE(statement, rule)

namespace hccl::verbs::mock {
namespace {

constexpr int kDepth = 4;
constexpr int kToInit = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kToReceive = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kToSend = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                        IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;

// Two queue pairs on one InfiniBand port, driven by hand.
class VerbsMock : public testing::Test {
 protected:
  void SetUp() override {
    DeviceSpec spec = InfinibandDevice("ib0", 1);
    spec.ports[0].mtu = IBV_MTU_2048;
    spec.ports[0].max_message = 512;
    Install({spec, RoceDevice("roce0", 2)});
    Hold(true);
    Open(0);
  }
  void TearDown() override { Close(); }

  void Open(int device) {
    int count = 0;
    ibv_device** list = verbs.get_device_list(&count);
    context = verbs.open_device(list[device]);
    verbs.free_device_list(list);
    verbs.fork_init();
    domain = verbs.alloc_pd(context);
    region = verbs.reg_mr_iova2(domain, memory.data(), memory.size(),
                                reinterpret_cast<uintptr_t>(memory.data()),
                                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
    channel = verbs.create_comp_channel(context);
    completions = verbs.create_cq(context, 16, nullptr, channel, 0);
    ibv_srq_init_attr receive_shape{.attr = {.max_wr = kDepth, .max_sge = 1}};
    receives = verbs.create_srq(domain, &receive_shape);
    for (ibv_qp*& end : ends) {
      ibv_qp_init_attr shape{
          .send_cq = completions,
          .recv_cq = completions,
          .srq = receives,
          .cap = {.max_send_wr = kDepth, .max_send_sge = 1, .max_inline_data = 32},
          .qp_type = IBV_QPT_RC};
      end = verbs.create_qp(domain, &shape);
      Modify(end,
             {.qp_state = IBV_QPS_INIT, .qp_access_flags = IBV_ACCESS_REMOTE_READ, .port_num = 1},
             kToInit);
    }
  }

  void Close() {
    Completions();
    for (ibv_qp* end : ends) {
      if (end != nullptr) verbs.destroy_qp(end);
    }
    verbs.destroy_srq(receives);
    if (completions != nullptr) verbs.destroy_cq(completions);
    verbs.destroy_comp_channel(channel);
    verbs.dereg_mr(region);
    verbs.dealloc_pd(domain);
    verbs.close_device(context);
  }

  void Modify(ibv_qp* end, ibv_qp_attr attributes, int mask) const {
    verbs.modify_qp(end, &attributes, mask);
  }

  void Aim(int end, ibv_mtu mtu, const ibv_ah_attr& route, int mask = kToReceive) const {
    Modify(ends[end],
           {.qp_state = IBV_QPS_RTR,
            .path_mtu = mtu,
            .dest_qp_num = ends[1 - end]->qp_num,
            .ah_attr = route},
           mask);
  }

  void Connect(ibv_mtu second_mtu = IBV_MTU_1024, uint16_t lid = 1) const {
    Aim(0, IBV_MTU_1024, {.dlid = lid, .port_num = 1});
    Aim(1, second_mtu, {.dlid = lid, .port_num = 1});
    for (ibv_qp* end : ends) Modify(end, {.qp_state = IBV_QPS_RTS, .timeout = 14}, kToSend);
  }

  ibv_sge Piece(size_t offset, uint32_t size) const {
    return {reinterpret_cast<uintptr_t>(memory.data()) + offset, size, region->lkey};
  }

  void Post(ibv_wr_opcode opcode, ibv_sge piece, unsigned flags, uint32_t remote_key = 0) const {
    ibv_send_wr work{.sg_list = &piece, .num_sge = 1, .opcode = opcode, .send_flags = flags};
    work.wr.rdma = {Piece(0, 0).addr, remote_key};
    ibv_send_wr* refused = nullptr;
    ibv_post_send(ends[0], &work, &refused);
  }
  void Send(ibv_sge piece, unsigned flags = 0) const { Post(IBV_WR_SEND, piece, flags); }
  void Read(unsigned flags) const { Post(IBV_WR_RDMA_READ, Piece(512, 8), flags, region->rkey); }

  void PostReceive(size_t offset = 512) const {
    ibv_sge piece = Piece(offset, 64);
    ibv_recv_wr work{.sg_list = &piece, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    ibv_post_srq_recv(receives, &work, &refused);
  }

  std::vector<ibv_wc> Completions() const {
    if (completions == nullptr) return {};
    RunAllRequests();
    std::vector<ibv_wc> found(16);
    found.resize(ibv_poll_cq(completions, 16, found.data()));
    return found;
  }

  bool Notified() const {
    pollfd entry{.fd = channel->fd, .events = POLLIN};
    return poll(&entry, 1, 0) == 1;
  }

  const Library& verbs = TheLibrary();
  std::array<char, 1024> memory{};
  ibv_context* context = nullptr;
  ibv_pd* domain = nullptr;
  ibv_mr* region = nullptr;
  ibv_comp_channel* channel = nullptr;
  ibv_cq* completions = nullptr;
  ibv_srq* receives = nullptr;
  std::array<ibv_qp*, 2> ends{};
};

TEST_F(VerbsMock, OnlyPollingASignalledCompletionFreesTheSendQueue) {
  Connect();
  for (int i = 0; i < kDepth; ++i) Read(i == 1 ? IBV_SEND_SIGNALED : 0);
  RunAllRequests();
  EXPECT_CAUGHT(Read(0), "send queue overflowed");
  EXPECT_EQ(Completions().size(), 1U);
  Read(0);
  Read(0);
  EXPECT_CAUGHT(Read(0), "send queue overflowed");
}

TEST_F(VerbsMock, CatchesOverflowOfTheOtherQueues) {
  Connect();
  for (size_t i = 0; i < kDepth; ++i) PostReceive(64 * i);
  EXPECT_CAUGHT(PostReceive(), "receive queue overflowed");
  completions->cqe = 1;
  Read(IBV_SEND_SIGNALED);
  Read(IBV_SEND_SIGNALED);
  EXPECT_CAUGHT(RunAllRequests(), "completion queue overflowed");
}

TEST_F(VerbsMock, CatchesMessagesThatAreTooLarge) {
  Connect();
  EXPECT_CAUGHT(Send(Piece(0, 33), IBV_SEND_INLINE), "inline limit");
  EXPECT_CAUGHT(Send(Piece(0, 513)), "max_msg_sz");
  PostReceive();
  Send(Piece(0, 65));
  EXPECT_CAUGHT(RunAllRequests(), "larger than the receive buffer");
}

TEST_F(VerbsMock, CatchesLocalMemoryOutOfBounds) {
  Connect();
  PostReceive();
  Send(Piece(memory.size() - 7, 8));
  EXPECT_CAUGHT(RunAllRequests(), "outside its region");
  Modify(ends[1], {.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

TEST_F(VerbsMock, AWrongRemoteKeyFailsWithGarbageAndFlushesTheRest) {
  Connect();
  Post(IBV_WR_RDMA_READ, Piece(512, 8), 0, region->lkey);
  Read(0);
  const std::vector<ibv_wc> found = Completions();
  ASSERT_EQ(found.size(), 2U);
  EXPECT_EQ(found[0].status, IBV_WC_REM_ACCESS_ERR);
  EXPECT_NE(found[0].opcode, IBV_WC_RDMA_READ);
  EXPECT_NE(found[0].byte_len, 8U);
  EXPECT_EQ(found[1].status, IBV_WC_WR_FLUSH_ERR);
}

TEST_F(VerbsMock, ReadsTheSourceLateUnlessItIsInline) {
  Connect();
  PostReceive(512);
  PostReceive(576);
  memory[0] = 'a';
  Send(Piece(0, 1));
  Send(Piece(0, 1), IBV_SEND_INLINE);
  memory[0] = 'b';
  EXPECT_EQ(Completions().size(), 2U);
  EXPECT_EQ(memory[512], 'b');
  EXPECT_EQ(memory[576], 'a');
}

TEST_F(VerbsMock, CatchesWrongStatesMasksAndEndlessRetries) {
  const ibv_ah_attr route{.dlid = 1, .port_num = 1};
  EXPECT_CAUGHT(Read(0), "not ready to send");
  EXPECT_CAUGHT(Modify(ends[0], {.qp_state = IBV_QPS_RTS}, kToSend), "no such change");
  EXPECT_CAUGHT(Aim(0, IBV_MTU_1024, route, kToReceive & ~IBV_QP_MIN_RNR_TIMER), "mask");
  Aim(0, IBV_MTU_1024, route);
  const ibv_qp_attr endless{.qp_state = IBV_QPS_RTS, .timeout = 14, .retry_cnt = 7};
  EXPECT_CAUGHT(Modify(ends[0], endless, kToSend), "never end");
}

TEST_F(VerbsMock, CatchesWrongMtus) {
  const ibv_ah_attr route{.dlid = 1, .port_num = 1};
  EXPECT_CAUGHT(Aim(0, IBV_MTU_4096, route), "exceeds the port's");
  Connect(IBV_MTU_2048);
  Read(0);
  EXPECT_CAUGHT(RunAllRequests(), "MTUs differ");
}

TEST_F(VerbsMock, CatchesWrongAddressing) {
  const ibv_ah_attr no_address{.port_num = 1};
  EXPECT_CAUGHT(Aim(0, IBV_MTU_1024, no_address), "needs a LID");
  Connect(IBV_MTU_1024, /*lid=*/9);
  Read(0);
  EXPECT_EQ(Completions().at(0).status, IBV_WC_RETRY_EXC_ERR);

  Close();
  Open(1);
  EXPECT_CAUGHT(Aim(0, IBV_MTU_1024, no_address), "needs a global route");
  const ibv_ah_attr from_hole{.grh = {.sgid_index = 2}, .is_global = 1, .port_num = 1};
  EXPECT_CAUGHT(Aim(0, IBV_MTU_1024, from_hole), "is a hole");
}

TEST_F(VerbsMock, NotifiesOnlyOfLaterCompletionsAndWantsEventsAcknowledged) {
  Connect();
  Read(IBV_SEND_SIGNALED);
  RunAllRequests();
  ibv_req_notify_cq(completions, /*solicited_only=*/1);
  Read(IBV_SEND_SIGNALED);
  RunAllRequests();
  EXPECT_FALSE(Notified());
  ibv_req_notify_cq(completions, /*solicited_only=*/0);
  Read(IBV_SEND_SIGNALED);
  RunAllRequests();
  ASSERT_TRUE(Notified());

  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  EXPECT_EQ(verbs.get_cq_event(channel, &queue, &unused), 0);
  EXPECT_CAUGHT(verbs.get_cq_event(channel, &queue, &unused), "would block");
  for (ibv_qp*& end : ends) verbs.destroy_qp(std::exchange(end, nullptr));
  EXPECT_CAUGHT(verbs.destroy_cq(std::exchange(completions, nullptr)), "unacknowledged");
}

TEST_F(VerbsMock, CatchesLeaks) {
  Connect();
  EXPECT_CAUGHT(verbs.close_device(context), "objects left");
  EXPECT_CAUGHT(verbs.dealloc_pd(domain), "freed in use");
  PostReceive();
  Send(Piece(0, 8));
  RunAllRequests();
  EXPECT_CAUGHT(verbs.destroy_qp(std::exchange(ends[1], nullptr)), "were lost");
}

}  // namespace
}  // namespace hccl::verbs::mock
