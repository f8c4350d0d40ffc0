#include "topology/shapes.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/parse.h"

namespace hccl {

// What follows a shape's name. After an error it gives the defaults, and Finish reports the error.
class ShapeArguments {
 public:
  explicit ShapeArguments(absl::string_view text) {
    for (const absl::string_view word :
         absl::StrSplit(text, absl::ByAnyChar(",;:"), absl::SkipWhitespace())) {
      const size_t equals = word.find('=');
      if (equals != absl::string_view::npos) {
        parameters_.emplace_back(word.substr(0, equals), word.substr(equals + 1));
      } else if (counts_.empty() && parameters_.empty()) {
        counts_ = word;
      } else {
        Refuse(FormatText("\"%s\" is not NAME=VALUE (decimals take a point)", word));
      }
    }
  }

  bool has_counts() const { return !counts_.empty(); }

  // From `least` to `most` numbers, such as 4x8. They can be left out only if there are `usual`
  // ones.
  std::vector<int> Counts(size_t least, size_t most, std::vector<int> usual = {}) {
    if (counts_.empty() && !usual.empty()) return usual;
    StatusOr<std::vector<int>> counts = ParseExtents(std::exchange(counts_, {}));
    if (counts.ok() && counts->size() >= least && counts->size() <= most) return *std::move(counts);
    counts.ok() ? Refuse("the number of counts is wrong") : error_.Update(counts.status());
    return std::vector<int>(least, 1);
  }

  template <typename Parser>
  int64_t Value(const char* name, const Parser& parse, int64_t usual) {
    accepted_.push_back(name);
    const size_t given = std::erase_if(parameters_, [&](const auto& parameter) {
      if (!ParseChoice(parameter.first, {&name, 1}).ok()) return false;
      const StatusOr<int64_t> value = parse(parameter.second);
      error_.Update(WithContext(value.status(), name));
      usual = value.value_or(usual);
      return true;
    });
    if (given > 1) Refuse(absl::StrCat(name, " is given twice"));
    return usual;
  }

  int Integer(const char* name, int most, int usual) {
    const auto parse = [&](absl::string_view text) { return ParseInteger(text, 1, most); };
    return static_cast<int>(Value(name, parse, usual));
  }

  void Refuse(const std::string& why) { error_.Update(MakeError(hcclInvalidArgument, why)); }

  Status Finish() {
    if (!counts_.empty()) Refuse("its size is fixed");
    for (const auto& [name, value] : parameters_) {
      error_.Update(ParseChoice(name, accepted_).status());
    }
    return error_;
  }

 private:
  absl::string_view counts_;
  std::vector<std::pair<absl::string_view, absl::string_view>> parameters_;
  std::vector<const char*> accepted_;
  Status error_;
};

namespace {

constexpr int64_t kGigabyte = 1'000'000'000;
constexpr int64_t kNanosecond = 1000;
constexpr int64_t kMicrosecond = 1000 * kNanosecond;
constexpr LinkSpec kPlainLink = {50 * kGigabyte, kMicrosecond};
// The cost of one message is assumed, since no vendor publishes it.
constexpr int64_t kAssumedMessagePs = 50 * kNanosecond;

LinkSpec LinkFrom(ShapeArguments& arguments, const LinkSpec& usual) {
  return {arguments.Value("bandwidth", ParseBandwidth, usual.bandwidth),
          arguments.Value("latency", ParseLatency, usual.latency_ps),
          arguments.Value("message", ParseLatency, usual.message_ps),
          arguments.Integer("count", kMaxLinkCount, usual.count)};
}

void SetGrid(Description& into, const Grid& grid, const LinkSpec& link) {
  into.grid = grid;
  into.ranks = grid.nodes();
  into.tiers = {{{grid.wraps ? "torus" : "mesh", link}}};
}

void Published(Description& into, const std::string& text) { into.figures.push_back({text, true}); }
void Assumed(Description& into, const std::string& text) { into.figures.push_back({text, false}); }

// Without a count, a preset has as many groups as the job needs.
void SetGroups(ShapeArguments& arguments, Description& into, int size, int usual) {
  const bool fixed = arguments.has_counts();
  const int64_t ranks = int64_t{arguments.Counts(1, 1, {usual})[0]} * size;
  (fixed ? into.ranks : into.usual_ranks) = std::min<int64_t>(ranks, kMaxDescribedRanks + 1);
}

template <bool kWraps>
void PlainGrid(ShapeArguments& arguments, Description& into) {
  SetGrid(into, {arguments.Counts(1, kMaxAxes), kWraps}, LinkFrom(arguments, kPlainLink));
}

void Flat(ShapeArguments& arguments, Description& into) {
  SetGroups(arguments, into, 1, 8);
  into.tiers = {{{"network", LinkFrom(arguments, kPlainLink)}}};
}

void Racks(ShapeArguments& arguments, Description& into) {
  const std::vector<int> counts = arguments.Counts(2, 2);
  into.ranks = counts[0] * counts[1];
  const LinkSpec inside = LinkFrom(arguments, kPlainLink);
  const LinkSpec uplink = {arguments.Value("uplink", ParseBandwidth, inside.bandwidth),
                           arguments.Value("uplink-latency", ParseLatency, inside.latency_ps),
                           inside.message_ps, arguments.Integer("uplinks", kMaxLinkCount, 1)};
  into.tiers = {{{"rack", inside}, counts[1]}, {{"cluster", uplink}}};
}

void Mtia300(ShapeArguments& arguments, Description& into) {
  constexpr int kRanksInRack = 16;
  constexpr int kNics = 12;
  constexpr int64_t kNic = 100 * kGigabyte;
  SetGroups(arguments, into, kRanksInRack, 4);
  const int64_t out = arguments.Value("scale-out", ParseBandwidth, 2 * kNic);
  if (out >= kNics * kNic) arguments.Refuse("scale-out must leave some of 1.2 TB/s for the rack");
  const auto nics = [&](int64_t total, int64_t latency_ps) -> LinkSpec {
    if (total % kNic != 0 || total <= 0) return {total, latency_ps, kAssumedMessagePs};
    return {kNic, latency_ps, kAssumedMessagePs, static_cast<int>(total / kNic)};
  };
  into.tiers = {{{"rack", nics(kNics * kNic - out, 2 * kMicrosecond)}, kRanksInRack},
                {{"cluster", nics(out, 5 * kMicrosecond), /*per_rank=*/true}}};
  Published(into, "16 ranks a rack, each with twelve 800 Gb/s NICs");
  Published(into, "by default 1 TB/s of them within the rack, and 200 GB/s across racks");
  Assumed(into, "those rates hold each way; 2 us within a rack, and 5 us across");
  Assumed(into, "switches never block; 50 ns a message");
}

// Returns the GPUs in a domain.
int AddNvl72Tiers(ShapeArguments& arguments, Description& into, const char* outer) {
  const int active = arguments.Integer("active", 72, 64);
  into.tiers = {
      {{"domain", {50 * kGigabyte, kMicrosecond, kAssumedMessagePs, 18}}, active},
      {{outer, {100 * kGigabyte, 5 * kMicrosecond, kAssumedMessagePs}, /*per_rank=*/true}}};
  Published(into, "72 GPUs a domain, each with 1.8 TB/s of NVLink in both ways together");
  Published(into, "800 Gb/s a GPU between domains");
  Assumed(into, FormatText("%d GPUs of a domain are active, and %d spare", active, 72 - active));
  Assumed(into, "1 us within a domain, and 5 us between; switches never block; 50 ns a message");
  return active;
}

void Nvl72(ShapeArguments& arguments, Description& into) {
  SetGroups(arguments, into, AddNvl72Tiers(arguments, into, "cluster"), 2);
}

void Nvl72Sites(ShapeArguments& arguments, Description& into) {
  constexpr int64_t kFibrePsPerMetre = 5 * kNanosecond;
  const std::vector<int> counts = arguments.Counts(2, 2, {2, 2});
  const int gpus = AddNvl72Tiers(arguments, into, "site") * counts[1];
  into.ranks = gpus * counts[0];
  into.tiers[1].size = counts[1];
  const int64_t metres = arguments.Value("distance", ParseDistance, 10'000);
  const LinkSpec between = {
      arguments.Value("bandwidth", ParseBandwidth, 100 * kGigabyte), metres * kFibrePsPerMetre,
      kAssumedMessagePs,
      arguments.Integer("count", kMaxLinkCount, std::clamp(gpus / 8, 1, kMaxLinkCount))};
  into.tiers.push_back({{"region", between}});
  Assumed(into, FormatText("sites are %g km apart, at 5 us a km of fibre", metres / 1e3));
  Assumed(into, "by default a site has one 800 Gb/s link to the others for every 8 GPUs");
}

void Tpu(ShapeArguments& arguments, Description& into, const Grid& grid, int64_t bandwidth) {
  SetGrid(into, grid, LinkFrom(arguments, {bandwidth, kMicrosecond, kAssumedMessagePs}));
  Assumed(into, "1 us a hop; 50 ns a message");
}

void TpuV5e(ShapeArguments& arguments, Description& into) {
  Published(into, "256 chips in a 2D torus; 400 GB/s a chip over 4 ports, both ways together");
  Tpu(arguments, into, {{16, 16}}, 50 * kGigabyte);
}

void TpuV4(ShapeArguments& arguments, Description& into) {
  Published(into, "a 4x4x4 cube of chips in a 3D torus; 6 links of 50 GB/s a chip");
  Assumed(into, "that rate holds each way");
  Tpu(arguments, into, {{4, 4, 4}}, 50 * kGigabyte);
}

void TpuV5p(ShapeArguments& arguments, Description& into) {
  Published(into, "8,960 chips in a 3D torus, 16x20x28; 1,200 GB/s a chip, both ways together");
  Assumed(into, "one job has the whole pod");
  Tpu(arguments, into, {{16, 20, 28}}, 100 * kGigabyte);
}

constexpr Shape kShapes[] = {
    {"torus", "torus:XxYxZ", "one to three axes that wrap around", PlainGrid<true>},
    {"mesh", "mesh:XxYxZ", "the same without wrapping", PlainGrid<false>},
    {"flat", "flat[:RANKS]", "one switch", Flat},
    {"racks", "racks:RACKSxRANKS", "racks whose ranks share their uplinks", Racks},
    {"mtia300", "mtia300[:RACKS]", "Meta's MTIA 300", Mtia300},
    {"nvl72", "nvl72[:DOMAINS]", "NVIDIA's GB300 NVL72", Nvl72},
    {"nvl72-sites", "nvl72-sites[:SITESxDOMAINS]", "NVL72 domains in sites far apart", Nvl72Sites},
    {"tpu-v5e", "tpu-v5e", "a pod of Google's TPU v5e, 16x16", TpuV5e},
    {"tpu-v4", "tpu-v4", "a cube of TPU v4, 4x4x4", TpuV4},
    {"tpu-v5p", "tpu-v5p", "a pod of TPU v5p, 16x20x28", TpuV5p},
};

absl::string_view NameIn(absl::string_view text) {
  return text.substr(0, text.find_first_of(":,;"));
}

const Shape* FindShape(absl::string_view text) {
  const std::string name = absl::StrReplaceAll(NameIn(text), {{" ", ""}});
  for (const Shape& shape : kShapes) {
    if (ParseChoice(name, {&shape.name, 1}).ok()) return &shape;
  }
  return nullptr;
}

}  // namespace

std::span<const Shape> Shapes() { return kShapes; }

bool IsShape(absl::string_view text) { return FindShape(text) != nullptr; }

StatusOr<Description> ParseShape(absl::string_view text) {
  const Shape* shape = FindShape(text);
  if (shape == nullptr) {
    const auto usage = [](std::string* out, const Shape& each) { out->append(each.usage); };
    return Error(hcclInvalidArgument, "\"%s\" is neither a file nor one of %s", text,
                 absl::StrJoin(kShapes, ", ", usage));
  }
  ShapeArguments arguments(text.substr(NameIn(text).size()));
  Description description = {std::string(text)};
  shape->make(arguments, description);
  if (description.ranks > kMaxDescribedRanks) {
    arguments.Refuse(FormatText("it has more than %d ranks", kMaxDescribedRanks));
  }
  HCCL_RETURN_IF_ERROR(
      WithContext(arguments.Finish(), FormatText("%s (written %s)", text, shape->usage)));
  return description;
}

StatusOr<std::vector<int>> ParseExtents(absl::string_view text) {
  std::vector<int> extents;
  int64_t product = 1;
  const std::string plain = absl::StrReplaceAll(text, {{"\u00d7", "x"}});
  for (const absl::string_view word : absl::StrSplit(plain, absl::ByAnyChar("xX*"))) {
    HCCL_ASSIGN_OR_RETURN(const int64_t extent, ParseInteger(word, 1, kMaxDescribedRanks));
    product *= extent;
    if (product > kMaxDescribedRanks) {
      return Error(hcclInvalidArgument, "%s is more than %d ranks", text, kMaxDescribedRanks);
    }
    extents.push_back(static_cast<int>(extent));
  }
  return extents;
}

}  // namespace hccl
