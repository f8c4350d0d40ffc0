#include "offload/synopsis.h"

#include "base/format.h"

namespace hccl {
namespace {

Synopsis SynopsisOfAccess(const Access& access) {
  using enum Synopsis::Type;
  const Synopsis::Type type = access.type == Access::Type::kFlush ? kFlush
                              : access.window == Access::kNone    ? kSignal
                              : access.type == Access::Type::kPut ? kPut
                                                                  : kGet;
  return {.count = access.bytes,
          .place = access.offset,
          .peer = access.peer,
          .index = access.signal,
          .type = type};
}

}  // namespace

Synopsis SynopsisOf(const Launch& launch, uint32_t number) {
  Synopsis synopsis;
  if (std::holds_alternative<Scalar>(launch.operation)) {
    synopsis = SynopsisOf(LabelOf(launch.call(), number));
    synopsis.signature |= launch.SignatureFlags();
    if (IsCaptured(launch.route)) synopsis.place = launch.route;
  } else if (const auto* message = std::get_if<PointToPoint>(&launch.operation)) {
    const Collective call = launch.call();
    synopsis = SynopsisOf(LabelOf(call, 0));
    synopsis.peer = message->peer;
    synopsis.index = TagOf(launch.route);
    synopsis.type = call.to != kNoRank ? Synopsis::Type::kSend : Synopsis::Type::kReceive;
  } else if (const auto* access = std::get_if<Access>(&launch.operation)) {
    synopsis = SynopsisOfAccess(*access);
  } else if (const auto* wait = std::get_if<SignalWait>(&launch.operation)) {
    synopsis = {.count = wait->count,
                .peer = wait->peer,
                .index = wait->signal,
                .type = Synopsis::Type::kSignalWait};
  } else {
    synopsis = {.peer = std::get<Service>(launch.operation).peer, .type = Synopsis::Type::kService};
  }
  synopsis.captured = IsCaptured(launch.route);
  return synopsis;
}

std::string Describe(const Synopsis& synopsis) {
  using enum Synopsis::Type;
  switch (synopsis.type) {
    case kCollective:
      return Describe(synopsis.label());
    case kSend:
    case kReceive:
      return FormatText(
          "%s(%s, %s%s)", synopsis.type == kSend ? "send" : "recv", DescribeData(synopsis.label()),
          synopsis.peer == PointToPoint::kAnyPeer ? "any peer"
                                                  : FormatText("peer %d", synopsis.peer),
          synopsis.index == 0 ? "" : FormatText(", tag %d", synopsis.index));
    case kPut:
    case kGet:
      return FormatText("%s(%d bytes at %d, peer %d)", synopsis.type == kPut ? "put" : "get",
                        synopsis.count, synopsis.place, synopsis.peer);
    case kFlush:
      return FormatText("flush(peer %d)", synopsis.peer);
    case kSignal:
      return FormatText("signal(%d, peer %d)", synopsis.index, synopsis.peer);
    case kSignalWait:
      return FormatText("waitsignal(%d of signal %d, peer %d)", synopsis.count, synopsis.index,
                        synopsis.peer);
    case kService:
      return FormatText("a one-sided operation of rank %d", synopsis.peer);
  }
  return "?";  // It was read from a damaged file.
}

std::string DescribeInFull(const Synopsis& synopsis) {
  if (synopsis.captured != 0) return "captured " + Describe(synopsis);
  if (synopsis.type != Synopsis::Type::kCollective) return Describe(synopsis);
  return FormatText("%s #%d", Describe(synopsis), synopsis.number);
}

}  // namespace hccl
