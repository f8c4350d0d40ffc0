#include "offload/op_descriptor.h"

#include "base/format.h"

namespace hccl {
namespace {

OpDescriptor DescriptorOfAccess(const Access& access) {
  using enum OpDescriptor::Type;
  const OpDescriptor::Type type = access.type == Access::Type::kFlush ? kFlush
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

OpDescriptor DescriptorOf(const Launch& launch, uint32_t number) {
  OpDescriptor descriptor;
  if (launch.IsCollective()) {
    descriptor = DescriptorOf(LabelOf(launch.call(), number));
    descriptor.signature |= launch.SignatureFlags();
    if (IsCaptured(launch.route)) descriptor.place = launch.route;
  } else if (const auto* message = std::get_if<PointToPoint>(&launch.operation)) {
    const Collective call = launch.call();
    descriptor = DescriptorOf(LabelOf(call, 0));
    descriptor.peer = message->peer;
    descriptor.index = TagOf(launch.route);
    descriptor.type = call.to != kNoRank ? OpDescriptor::Type::kSend : OpDescriptor::Type::kReceive;
  } else if (const auto* access = std::get_if<Access>(&launch.operation)) {
    descriptor = DescriptorOfAccess(*access);
  } else if (const auto* wait = std::get_if<SignalWait>(&launch.operation)) {
    descriptor = {.count = wait->count,
                  .peer = wait->peer,
                  .index = wait->signal,
                  .type = OpDescriptor::Type::kSignalWait};
  } else {
    descriptor = {.peer = std::get<Service>(launch.operation).peer,
                  .type = OpDescriptor::Type::kService};
  }
  descriptor.captured = IsCaptured(launch.route);
  return descriptor;
}

std::string Describe(const OpDescriptor& descriptor) {
  using enum OpDescriptor::Type;
  switch (descriptor.type) {
    case kCollective:
      return Describe(descriptor.label());
    case kSend:
    case kReceive:
      return FormatText("%s(%s, %s%s)", descriptor.type == kSend ? "send" : "recv",
                        DescribeData(descriptor.label()),
                        descriptor.peer == PointToPoint::kAnyPeer
                            ? "any peer"
                            : FormatText("peer %d", descriptor.peer),
                        descriptor.index == 0 ? "" : FormatText(", tag %d", descriptor.index));
    case kPut:
    case kGet:
      return FormatText("%s(%d bytes at %d, peer %d)", descriptor.type == kPut ? "put" : "get",
                        descriptor.count, descriptor.place, descriptor.peer);
    case kFlush:
      return FormatText("flush(peer %d)", descriptor.peer);
    case kSignal:
      return FormatText("signal(%d, peer %d)", descriptor.index, descriptor.peer);
    case kSignalWait:
      return FormatText("waitsignal(%d of signal %d, peer %d)", descriptor.count, descriptor.index,
                        descriptor.peer);
    case kService:
      return FormatText("a one-sided operation of rank %d", descriptor.peer);
  }
  return "?";  // It was read from a damaged file.
}

std::string DescribeInFull(const OpDescriptor& descriptor) {
  if (descriptor.captured != 0) return "captured " + Describe(descriptor);
  if (descriptor.type != OpDescriptor::Type::kCollective) return Describe(descriptor);
  return FormatText("%s #%d", Describe(descriptor), descriptor.number);
}

}  // namespace hccl
