#include "cli/call.h"

#include "cli/options.h"
#include "compiler/compile.h"
#include "compiler/options.h"

namespace hccl {
namespace {

Status DoesNotApply(const char* option, Kind kind) {
  return Error(hcclInvalidArgument, "%s does not apply to %s", option, Name(kind));
}

// As in nccl-tests, the size is that of the larger buffer, rounded down to whole elements.
StatusOr<uint64_t> ParseCount(absl::string_view text, const Collective& call, int ranks) {
  HCCL_ASSIGN_OR_RETURN(const uint64_t bytes, ForOption("--bytes", ParseBytes(text)));
  if (call.kind == Kind::kBarrier || call.kind == Kind::kAllToAllV) return 0;
  const BlockCounts blocks = BlocksOf(call, call.root, ranks);
  const uint64_t smallest = std::max(blocks.input, blocks.output) * SizeOf(call.type);
  if (bytes > 0 && bytes < smallest) {
    return Error(hcclInvalidArgument, "--bytes: %s of %s on %d ranks takes 0, or at least %d",
                 Name(call.kind), Name(call.type), ranks, smallest);
  }
  return bytes / smallest;
}

}  // namespace

std::vector<const char*> WireFormatNames() {
  std::vector<const char*> names(kWireFormats.size());
  std::ranges::transform(kWireFormats, names.begin(), &WireFormatInfo::name);
  return names;
}

StatusOr<WireFormat> ParseWireFormat(const WireOptions& options) {
  HCCL_ASSIGN_OR_RETURN(const auto format,
                        ParseEnum<WireFormat>("--wire", options.format, WireFormatNames()));
  if (options.tier && format == WireFormat::kExact) {
    return Error(hcclInvalidArgument, "--wire-tier needs a format, such as --wire int8");
  }
  return format;
}

void NoteIfLeftExact(const WireOptions& options, const Collective& call) {
  const WireFormat format = ParseWireFormat(options).value_or(WireFormat::kExact);
  if (format == call.options.wire) return;
  absl::FPrintF(stderr,
                "hccl: no hop is encoded in %s, so the call is exact. Shared memory and the tiers "
                "inside --wire-tier never are; --topology or --transport gives other links.\n",
                Name(format));
}

StatusOr<Collective> ParseCall(const CallOptions& options, int rank, const Profile& profile) {
  const int ranks = profile.ranks;
  Collective call{.in_place = options.in_place};
  HCCL_ASSIGN_OR_RETURN(call.kind, ParseEnum<Kind>("collective", options.collective, kKindNames));
  HCCL_ASSIGN_OR_RETURN(call.type, ParseEnum<DataType>("--type", options.type, kDataTypeNames));
  if (options.op) {
    if (!Reduces(call.kind)) return DoesNotApply("--op", call.kind);
    HCCL_ASSIGN_OR_RETURN(call.op, ParseEnum<ReduceOp>("--op", *options.op, kReduceOpNames));
    if (!Supports(call.type, call.op)) {
      return Error(hcclInvalidArgument, "--op: there is no %s of %s", Name(call.op),
                   Name(call.type));
    }
  }
  if (options.root) {
    if (!HasRoot(call.kind)) return DoesNotApply("--root", call.kind);
    HCCL_ASSIGN_OR_RETURN(call.root, ParseInt("--root", *options.root, 0, ranks - 1));
  }
  if (call.in_place && (call.kind == Kind::kSendRecv || call.kind == Kind::kBarrier)) {
    return DoesNotApply("--in-place", call.kind);
  }
  if (HasRoot(call.kind) && rank != call.root) call.in_place = false;  // It has only one buffer.
  call = CallsOfRank(call, rank, ranks).front();
  HCCL_ASSIGN_OR_RETURN(call.count, ParseCount(options.bytes, call, ranks));
  HCCL_ASSIGN_OR_RETURN(const WireFormat wire, ParseWireFormat(options.wire));
  HCCL_ASSIGN_OR_RETURN(call.options,
                        ParseOptions("", wire, options.wire.tier.value_or(""), call, profile));
  return ResolveOptions(call, profile);
}

}  // namespace hccl
