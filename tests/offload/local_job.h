// The links and plans of a job whose ranks are all driven by one thread, with no control plane.
#pragma once

#include <sys/socket.h>

#include <numeric>

#include "compiler/cost_model.h"
#include "offload/launch.h"
#include "transport/link_set.h"
#include "transport/transports.h"

namespace hccl {

// Its slots are small, so that a few hundred elements take several batches.
inline constexpr LinkShape kSmallSlots = {kLanesPerLink, 8, 256};

inline std::unique_ptr<LinkSet> MakeLinks(
    int rank, int ranks, std::function<void(int)> want = [](int /*peer*/) {},
    const LinkShape& shape = kSmallSlots) {
  auto links = std::make_unique<LinkSet>(rank, ranks, shape, std::move(want));
  HCCL_CHECK(links->Prepare({[](int /*peer*/) { return uint8_t{0}; }}).ok());
  links->Adopt(TransportKind::kShm, MakeShmTransport(shape).value());
  return links;
}

inline void Connect(LinkSet& dialer, int dialer_rank, LinkSet& answerer, int answerer_rank) {
  const Greeting offer = dialer.Open(answerer_rank, TransportKind::kShm, true).value();
  HCCL_CHECK(answerer.Open(dialer_rank, TransportKind::kShm, false).ok());
  HCCL_CHECK(dialer.Accept(answerer_rank, answerer.Accept(dialer_rank, offer).value()).ok());
  std::array<int, 2> sockets{};
  HCCL_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) == 0);
  HCCL_CHECK(dialer.Start(answerer_rank, Fd::Receive([&] { return sockets[0]; })).ok());
  HCCL_CHECK(answerer.Start(dialer_rank, Fd::Receive([&] { return sockets[1]; })).ok());
}

// With no `algorithm`, it takes the one that the library would.
inline std::shared_ptr<const PreparedPlan> PlanFor(const Collective& call, int rank, int ranks,
                                                   const Algorithm* algorithm = nullptr,
                                                   const LinkShape& shape = kSmallSlots) {
  Profile profile = MakeProfile(ranks, true, TransportKind::kShm, false, {}).value();
  profile.target.slots = shape.slots;
  profile.target.slot_bytes = shape.slot_bytes;
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  if (algorithm == nullptr) algorithm = &Select(call, profile);
  return std::make_shared<PreparedPlan>(
      Compile(*algorithm, call, {order, rank}, profile.target).value(), /*streams=*/false);
}

inline Launch LaunchFor(const std::shared_ptr<const PreparedPlan>& plan, uint64_t count,
                        const std::byte* input, std::byte* output, uint32_t number = 0) {
  return {{{.count = count, .number = number, .signature = plan->signature}, input, output}, plan};
}

inline Collective SumOf(uint64_t count) { return {.count = count, .type = DataType::kInt32}; }

inline std::byte* BytesIn(std::vector<int32_t>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

}  // namespace hccl
