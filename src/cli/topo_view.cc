#include "cli/topo_view.h"

#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "base/printable.h"
#include "chart/svg.h"
#include "topology/name_list.h"

namespace hccl {
namespace {

constexpr size_t kMostListed = 8;
constexpr size_t kLongestRankList = 48;

std::string TitleOf(const Network& network) {
  const Fabric& fabric = network.profile.links->fabric();
  const std::string& name = network.description.name;
  std::string title = absl::StrFormat("%s: %s", name.empty() ? "discovered" : name,
                                      Counted(fabric.ranks(), "rank"));
  if (fabric.grid())
    absl::StrAppend(&title, " in a ", fabric.grid()->Shape(), " ", fabric.tiers()[0].name);
  return title;
}

std::string LinksOf(const Fabric& fabric, int index) {
  static constexpr std::array kOrigins = {" (assumed)", "", " (measured)"};
  const Tier& tier = fabric.tiers()[index];
  const LinkSpec& link = tier.link;
  std::string text = absl::StrFormat("%d x %s each way for each %s, %s", link.count,
                                     FormatBandwidth(link.bandwidth),
                                     fabric.grid()   ? "port"
                                     : tier.per_rank ? "rank"
                                                     : fabric.tiers()[index - 1].name,
                                     FormatLatency(link.latency_ps));
  if (link.message_ps > 0)
    absl::StrAppend(&text, ", ", FormatLatency(link.message_ps), " a message");
  return text + kOrigins[static_cast<size_t>(link.origin)];
}

std::string CostOf(const HostLevel& level) {
  return absl::StrFormat("a level in a host; reading from another takes %d times as long (assumed)",
                         level.read_cost);
}

// The same groups, with each level inside the hosts as a tier, which is how they are drawn.
Fabric WithLevelsAsTiers(const Fabric& fabric) {
  std::vector<Tier> tiers;
  for (const HostLevel& level : fabric.host_levels()) {
    Tier tier = {{level.name}, {}, {"any"}};
    for (const int label : level.label_of) {
      tier.label_of.push_back(label - kUnbound);
      while (std::ssize(tier.names) <= tier.label_of.back()) {
        tier.names.push_back(absl::StrCat(std::ssize(tier.names) + kUnbound));
      }
    }
    tiers.push_back(std::move(tier));
  }
  tiers.insert(tiers.end(), fabric.tiers().begin(), fabric.tiers().end());
  return {std::move(tiers), fabric.order()};
}

std::string RanksIn(const Fabric& fabric, const Interval& group) {
  std::vector<int> ranks(fabric.order().begin() + group.begin,
                         fabric.order().begin() + group.end());
  std::sort(ranks.begin(), ranks.end());
  std::string list = AbbreviateRanks(ranks);
  if (list.size() > kLongestRankList)
    list = list.substr(0, list.rfind(',', kLongestRankList)) + ",...";
  return (group.size == 1 ? "rank " : "ranks ") + list;
}

std::vector<Interval> MembersOf(const Fabric& fabric, int tier, const Interval& group) {
  std::vector<Interval> members;
  for (int position = group.begin; position < group.end(); position = members.back().end()) {
    members.push_back(fabric.GroupAround(tier - 1, position));
  }
  return members;
}

void AddTree(const Fabric& fabric, int tier, const Interval& group, const std::string& indent,
             std::string& text) {
  absl::StrAppend(&text, indent, Printable(fabric.NameOfGroupAround(tier, group.begin)), ": ",
                  RanksIn(fabric, group), "\n");
  if (tier == 0) return;
  const std::vector<Interval> members = MembersOf(fabric, tier, group);
  for (size_t i = 0; i < std::min(members.size(), kMostListed); ++i) {
    AddTree(fabric, tier - 1, members[i], indent + "  ", text);
  }
  if (members.size() > kMostListed) {
    absl::StrAppend(&text, indent, "  and ", members.size() - kMostListed, " more\n");
  }
}

// Draws a group above its members, from `left` on, and returns the right edge.
double DrawTree(Svg& svg, const Fabric& fabric, int tier, const Interval& group, double left,
                double top) {
  constexpr double kRow = 70;
  const std::string name = fabric.NameOfGroupAround(tier, group.begin);
  const std::string ranks = RanksIn(fabric, group);
  const double width = 16 + 6.5 * static_cast<double>(std::max(name.size(), ranks.size()));
  const std::vector<Interval> members = MembersOf(fabric, tier, group);
  const size_t shown =
      tier == 0 ? 0 : std::min(members.size(), fabric.tiers().size() > 2 ? 3 : kMostListed);
  std::vector<double> middles;
  double right = left;
  for (size_t i = 0; i < shown; ++i) {
    const double start = right;
    right = DrawTree(svg, fabric, tier - 1, members[i], start, top + kRow);
    middles.push_back((start + right - 10) / 2);
  }
  if (tier > 0 && members.size() > shown) {
    svg.Text({right, top + kRow + 24}, absl::StrCat("+", members.size() - shown));
    right += 46;
  }
  right = std::max(right, left + width + 10);
  const double middle = (left + right - 10) / 2;
  for (const double member : middles)
    svg.Line({middle, top + 40}, {member, top + kRow}, "#789", 1.5);
  svg.Box({middle - width / 2, top}, {width, 40}, tier == 0 ? "#dbeafe" : "#fef3c7");
  svg.Text({middle, top + 17}, name, "middle");
  svg.Text({middle, top + 32}, ranks, "middle", 10);
  return right;
}

// The last two axes are a plane, and planes stand side by side. A dashed link wraps around, or
// leads to a node that is not drawn.
void DrawGrid(Svg& svg, const Fabric& fabric, double top) {
  constexpr int kMostInPlane = 32;
  constexpr int kMostPlanes = 4;
  constexpr double kPitch = 44;
  const Grid& grid = *fabric.grid();
  std::vector<int> extents = grid.extents;
  extents.insert(extents.begin(), kMaxAxes - extents.size(), 1);
  std::vector<int> rank_at(grid.nodes(), -1);
  for (const int rank : fabric.order()) rank_at[fabric.NodeOf(rank)] = rank;
  const int rows = std::min(extents[1], kMostInPlane);
  const int columns = std::min(extents[2], kMostInPlane);
  const int planes = std::min(extents[0], columns > 8 ? 1 : kMostPlanes);
  for (int plane = 0; plane < planes; ++plane) {
    const double left = 46 + plane * (columns + 1) * kPitch;
    const auto at = [&](double row, double column) {
      return Svg::Point{left + column * kPitch, top + 50 + row * kPitch};
    };
    if (extents[0] > 1) {
      svg.Text({left - 16, top + 8}, absl::StrFormat("plane %d of %d", plane + 1, extents[0]));
    }
    for (int row = 0; row < rows; ++row) {
      if (grid.wraps && columns > 1)
        svg.Line(at(row, -0.7), at(row, columns - 0.3), "#789", 1, true);
      svg.Line(at(row, 0), at(row, columns - 1), "#789", 2);
    }
    for (int column = 0; column < columns; ++column) {
      if (grid.wraps && rows > 1)
        svg.Line(at(-0.7, column), at(rows - 0.3, column), "#789", 1, true);
      svg.Line(at(0, column), at(rows - 1, column), "#789", 2);
      for (int row = 0; row < rows; ++row) {
        const int rank = rank_at[(plane * extents[1] + row) * extents[2] + column];
        svg.Dot(at(row, column), 15, rank < 0 ? "#eee" : "#bfdbfe");
        if (rank >= 0) svg.Text(at(row + 0.08, column), absl::StrCat(rank), "middle", 10);
      }
    }
  }
}

}  // namespace

std::string FiguresAsText(const Description& description) {
  std::string text;
  for (const bool published : {true, false}) {
    for (const Figure& figure : description.figures) {
      if (figure.published != published) continue;
      absl::StrAppend(&text, published ? "  published: " : "  assumed:   ", figure.text, "\n");
    }
  }
  return text;
}

std::string NetworkAsText(const Network& network) {
  const Fabric& fabric = network.profile.links->fabric();
  std::string text = Printable(TitleOf(network)) + "\n" + FiguresAsText(network.description) + "\n";
  for (const HostLevel& level : fabric.host_levels()) {
    absl::StrAppendFormat(&text, "%-10s %s\n", level.name, CostOf(level));
  }
  for (int tier = 0; tier < std::ssize(fabric.tiers()); ++tier) {
    absl::StrAppendFormat(&text, "%-10s %s\n", Printable(fabric.tiers()[tier].name),
                          Printable(LinksOf(fabric, tier)));
  }
  if (fabric.grid()) return text;
  text += "\n";
  const Fabric tree = WithLevelsAsTiers(fabric);
  AddTree(tree, static_cast<int>(tree.tiers().size()) - 1, {0, fabric.ranks()}, "", text);
  return text;
}

std::string NetworkAsSvg(const Network& network) {
  const Fabric& fabric = network.profile.links->fabric();
  const int tiers = static_cast<int>(fabric.tiers().size());
  Svg svg;
  svg.Text({16, 26}, TitleOf(network), "start", 16);
  double top = 50;
  for (int tier = tiers - 1; tier >= 0; --tier, top += 18) {
    svg.Text({16, top}, absl::StrCat(fabric.tiers()[tier].name, ": ", LinksOf(fabric, tier)));
  }
  const std::vector<HostLevel>& levels = fabric.host_levels();
  for (auto level = levels.rbegin(); level != levels.rend(); ++level, top += 18) {
    svg.Text({16, top}, absl::StrCat(level->name, ": ", CostOf(*level)));
  }
  if (fabric.grid()) {
    DrawGrid(svg, fabric, top);
  } else {
    const Fabric tree = WithLevelsAsTiers(fabric);
    DrawTree(svg, tree, static_cast<int>(tree.tiers().size()) - 1, {0, fabric.ranks()}, 16, top);
  }
  return svg.Finish();
}

}  // namespace hccl
