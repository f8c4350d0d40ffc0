#include "sweep.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <stdexcept>

#include "absl/strings/str_format.h"
#include "layout.h"

namespace hccl::perf {
namespace {

// Where there is a block for each rank, nccl-tests rounds it down to 16 bytes. Where that would
// leave nothing, a block here keeps its elements, and at least one.
size_t CountFor(uint64_t bytes, Kind collective, const Type& type, int ranks, bool exact) {
  if (bytes == 0 || collective == Kind::kBarrier) return 0;
  uint64_t block = bytes / Blocks(collective, ranks);
  const bool has_blocks = ScattersInput(collective) || GathersOutput(collective);
  if (has_blocks && !exact && block >= 16) block -= block % 16;
  return std::max<size_t>(block / type.size, 1);
}

bool FitsWireFormats(const Case& c) {
  return (c.type.id == hcclFloat32 || c.type.id == hcclFloat16 || c.type.id == hcclBfloat16) &&
         (!Reduces(c.collective) || c.op.id == hcclSum || c.op.id == hcclAvg ||
          c.op.id == kPreMulSum);
}

std::vector<int> RootsFor(Kind collective, const Options& options, int ranks) {
  if (!HasRoot(collective)) return {-1};
  if (options.root && *options.root >= ranks) {
    throw std::invalid_argument(absl::StrFormat("-r,--root: there is no rank %d; the last is %d",
                                                *options.root, ranks - 1));
  }
  if (options.root) return {*options.root};
  std::vector<int> roots(ranks);
  std::iota(roots.begin(), roots.end(), 0);
  return roots;
}

}  // namespace

std::vector<Series> PlanSweep(Kind collective, const Options& options, int ranks,
                              const MpiBackend* mpi) {
  const std::vector<Op> ops = Reduces(collective) ? options.ops : std::vector{kNoOp};
  std::vector<Series> sweep;
  std::string why_not;
  for (const Type& type : options.types) {
    std::vector<size_t> counts(options.sizes.size());
    std::transform(options.sizes.begin(), options.sizes.end(), counts.begin(), [&](uint64_t bytes) {
      return CountFor(bytes, collective, type, ranks, options.exact_sizes);
    });
    counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
    for (const Op& op : ops) {
      for (const int root : RootsFor(collective, options, ranks)) {
        const Case largest = {collective,
                              type,
                              op,
                              root,
                              counts.back(),
                              collective == Kind::kAllToAllV ? options.skew : std::nullopt,
                              options.wire};
        if (mpi && BusiestBytes(largest, ranks) / type.size > INT_MAX) {
          throw std::invalid_argument("MPI takes fewer than 2^31 elements in a call; lower -e");
        }
        if (!MakesSense(type, op)) {
          why_not = absl::StrFormat("%s is not defined for %s", op.name, type.name);
        } else if (options.wire.is_lossy() && !FitsWireFormats(largest)) {
          why_not = "--wire serves float, half and bfloat16, and reduces by sum, avg or mulsum";
        } else if (mpi && !mpi->Has(largest)) {
          why_not = absl::StrFormat("MPI has no %s of %s to compare with", op.name, type.name);
        } else {
          sweep.push_back({largest, counts});
        }
      }
    }
    if (collective == Kind::kBarrier) break;
  }
  if (sweep.empty()) throw std::invalid_argument(why_not);
  return sweep;
}

}  // namespace hccl::perf
