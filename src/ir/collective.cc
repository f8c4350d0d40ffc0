#include "ir/collective.h"

#include "base/format.h"

namespace hccl {
namespace {

// The name for bits [from, to) of a signature. It may come from a peer, and be out of range.
template <size_t kSize>
const char* NameIn(const std::array<const char*, kSize>& names, const Label& label, int from,
                   int to) {
  const uint32_t index = (label.signature % (1U << to)) >> from;
  return index < kSize ? names[index] : "?";
}

const char* TypeName(const Label& label) {
  return NameIn(kDataTypeNames, label, kTypeShift, kPathShift);
}

}  // namespace

std::string DescribeData(const Label& label) {
  return FormatText("%d %s", CountOf(label), TypeName(label));
}

std::string Describe(const Label& label) {
  const Kind kind = KindOf(label);
  if (kind == Kind::kBarrier) return Name(kind);
  std::string text = FormatText("%s(%s", NameIn(kKindNames, label, 0, kTypeShift),
                                kind == Kind::kAllToAllV ? TypeName(label) : DescribeData(label));
  if (kind == Kind::kAllToAllV && (label.signature & kDynamicCounts) != 0)
    text.insert(0, "dynamic ");
  if (Reduces(kind)) {
    AppendText(&text, ", %s", NameIn(kReduceOpNames, label, kOpShift, kRootShift));
  }
  if (HasRoot(kind)) AppendText(&text, ", root %d", label.signature >> kRootShift);
  const CollectiveOptions options = OptionsOf(label);
  if (const auto wire = static_cast<size_t>(options.wire); wire != 0) {
    AppendText(&text, ", %s on the wire", wire < kWireFormats.size() ? Name(options.wire) : "?");
  }
  if (options.wire_tier != 0) AppendText(&text, " from tier %d", options.wire_tier + 1);
  if (options.algorithm != 0) AppendText(&text, ", algorithm number %d", options.algorithm);
  return text + ((label.signature & kBetweenDevices) != 0 ? ", between GPUs)" : ")");
}

}  // namespace hccl
