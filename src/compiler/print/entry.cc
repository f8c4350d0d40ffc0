#include "compiler/print/entry.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "base/format.h"
#include "ir/relations.h"

namespace hccl {
namespace {

constexpr std::array kSpaceNames = {"in", "out", "tmp", "peer"};

}  // namespace

std::optional<ByteRange> RangeOf(const Plan& plan, const Wqe& entry, const Operand& operand) {
  if (plan.call.kind == Kind::kAllToAllV) return std::nullopt;
  const Extent extent = plan.slicing.ExtentOf(entry, 0, plan.call.count);
  const uint64_t size = ElementBytes(plan.call, operand);
  const uint64_t length = extent.length * size;
  if (operand.space == Space::kScratch) {
    const uint64_t unit = plan.slicing.slice;
    return ByteRange{operand.index * unit, length, entry.blocks,
                     entry.parts * unit * size * operand.stride};
  }
  const uint64_t block_bytes = plan.call.count * size;
  return ByteRange{operand.index * block_bytes + extent.offset * size, length, entry.blocks,
                   block_bytes * operand.stride};
}

std::optional<uint64_t> FrameBytesOf(const Plan& plan, const Wqe& entry, const Operand& lane) {
  if (plan.call.kind == Kind::kAllToAllV) return std::nullopt;
  return plan.FrameBytes(entry, lane, 0);
}

std::string FormatOperand(const Plan& plan, const Wqe& entry, const Operand& operand) {
  std::string text = kSpaceNames[static_cast<size_t>(operand.space)];
  if (plan.IsLocal(operand)) {
    text = FormatText("local%d", operand.channel);
  } else if (operand.space == Space::kLane) {
    AppendText(&text, "%d", operand.index);
    if (operand.channel != 0) AppendText(&text, ".%d", operand.channel);
  } else if (const std::optional<ByteRange> range = RangeOf(plan, entry, operand)) {
    AppendText(&text, "[%d+%d", range->offset, range->length);
    if (range->rows > 1) AppendText(&text, " x%d", range->rows);
    if (operand.stride > 1) AppendText(&text, " every %d", range->stride);
    text += ']';
  } else {
    AppendText(&text, "[%s %d]", operand.space == Space::kScratch ? "unit" : "block",
               operand.index);
  }
  if (ElementBytes(plan.call, operand) != SizeOf(plan.call.type)) {
    AppendText(&text, ":%s", TypeName(plan.call, operand));
  }
  if (operand.encoded) {
    AppendText(&text, ":%s", Name(plan.call.options.wire));
    if (const auto bytes = FrameBytesOf(plan, entry, operand)) AppendText(&text, "[%d]", *bytes);
  }
  if (operand.last_use) text += '!';
  return text;
}

std::string FormatChunk(const Plan& plan, Space space, uint32_t block, uint32_t part) {
  return FormatOperand(plan, {.part = part}, {.index = block, .space = space});
}

std::string FormatAction(const Plan& plan, const Wqe& entry) {
  if (IsSignal(entry)) {
    return FormatText("signal %d", entry.signal);
  }
  const auto join = [&](std::span<const Operand> operands, bool quantizes) {
    return absl::StrJoin(operands, ", ", [&](std::string* text, const Operand& operand) {
      const std::string name = FormatOperand(plan, entry, operand);
      *text += (quantizes || operand.quantized) && !operand.encoded ? "q(" + name + ")" : name;
    });
  };
  const bool divides = entry.completes && plan.call.op == ReduceOp::kAvg;
  return FormatText("%s%s -> %s", join(plan.Sources(entry), false),
                    divides ? FormatText(" /%d", plan.ranks) : "",
                    join(plan.Destinations(entry), entry.quantizes));
}

std::string FormatFlowControl(const Wqe& entry) {
  std::vector<std::string> fields;
  if (entry.wqe_sync != kNoEntry) fields.push_back(FormatText("after #%d", entry.wqe_sync));
  if (entry.rx_sync) fields.emplace_back("rx_sync");
  if (entry.sync) fields.emplace_back("sync");
  if (entry.fence) fields.emplace_back("fence");
  if (entry.multicast) fields.emplace_back(entry.repeats ? "repeats" : "multicast");
  return absl::StrJoin(fields, ", ");
}

std::string FormatEntry(const Plan& plan, uint32_t index) {
  const Wqe& entry = plan.entries[index];
  const std::string flow_control = FormatFlowControl(entry);
  return FormatText("#%d %s %s%s", index, Name(entry.opcode), FormatAction(plan, entry),
                    flow_control.empty() ? "" : "  (" + flow_control + ")");
}

std::string FormatCall(const Collective& call) {
  std::string text = Describe(call);
  if (call.to != kNoRank) AppendText(&text, ", to rank %d", call.to);
  if (call.from != kNoRank) AppendText(&text, ", from rank %d", call.from);
  return call.in_place ? text + ", in place" : text;
}

}  // namespace hccl
