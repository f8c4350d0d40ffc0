#include "offload/op_descriptor.h"

#include "base/format.h"

namespace hccl {

std::string Describe(const OpDescriptor& op) {
  using enum OpDescriptor::Type;
  switch (op.type) {
    case kCollective:
      return Describe(op.label());
    case kSend:
    case kReceive:
      return FormatText(
          "%s(%s, %s%s)", op.type == kSend ? "send" : "recv", DescribeData(op.label()),
          op.peer == OpDescriptor::kAnyPeer ? "any peer" : FormatText("peer %d", op.peer),
          op.index == 0 ? "" : FormatText(", tag %d", op.index));
    case kPut:
    case kGet:
      return FormatText("%s(%d bytes at %d, peer %d)", op.type == kPut ? "put" : "get", op.count,
                        op.offset, op.peer);
    case kFlush:
      return FormatText("flush(peer %d)", op.peer);
    case kSignal:
      return FormatText("signal(%d, peer %d)", op.index, op.peer);
    case kSignalWait:
      return FormatText("waitsignal(%d of signal %d, peer %d)", op.count, op.index, op.peer);
    case kService:
      return FormatText("a one-sided operation of rank %d", op.peer);
    default:
      return "?";  // It was read from a damaged file.
  }
}

std::string DescribeInFull(const OpDescriptor& op) {
  if (op.captured != 0) return "captured " + Describe(op);
  return op.IsCollective() ? FormatText("%s #%d", Describe(op), op.number) : Describe(op);
}

}  // namespace hccl
