#include "topology/description_file.h"

#include <cstring>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/parse.h"
#include "topology/name_list.h"
#include "topology/shapes.h"

namespace hccl {
namespace {

constexpr int kVersion = 1;

auto UpTo(int64_t most) {
  return [most](absl::string_view text) { return ParseInteger(text, 1, most); };
}

bool IsNumber(absl::string_view name) {
  return std::all_of(name.begin(), name.end(), absl::ascii_isdigit);
}

bool AreNumbers(const GroupByMember& members) {
  return std::all_of(members.begin(), members.end(),
                     [](const auto& member) { return IsNumber(member.first); });
}

// What the members of a tier are called. Ranks, and groups without names, have numbers.
class InnerNames {
 public:
  InnerNames() = default;
  explicit InnerNames(const TierRule& inner) : are_hosts_(inner.is_host) {
    for (const std::string& name : inner.names) names_.insert(absl::AsciiStrToLower(name));
  }

  bool Has(absl::string_view name) const { return names_.contains(absl::AsciiStrToLower(name)); }
  // Leading zeros count in a name, and not in a number.
  std::string Plain(const std::string& name) const {
    if (are_hosts_ || name.empty() || !IsNumber(name) || Has(name)) return name;
    return name.substr(std::min(name.find_first_not_of('0'), name.size() - 1));
  }

 private:
  std::set<std::string> names_;
  bool are_hosts_ = false;
};

// Adds the names in a string or a list to `group`, or each to a group of its own if that is -1.
Status AddMembers(const JsonValue& value, const InnerNames& inner, int group,
                  GroupByMember& members) {
  if (value.type == JsonValue::Type::kObject) return value.Refuse("must be a name or a list");
  for (const JsonValue& item : value.items) {
    HCCL_RETURN_IF_ERROR(AddMembers(item, inner, group, members));
  }
  const StatusOr<std::vector<std::string>> names = ExpandNames(
      value.text, kMaxDescribedRanks - std::min<size_t>(members.size(), kMaxDescribedRanks),
      [&](absl::string_view name) { return inner.Has(name); });
  if (!names.ok()) return WithContext(names.status(), value.place);
  for (const std::string& written : *names) {
    const std::string name = inner.Plain(written);
    const int into = group >= 0 ? group : static_cast<int>(members.size());
    if (!members.try_emplace(absl::AsciiStrToLower(name), into).second) {
      return value.Refuse(FormatText("\"%s\" is listed twice", name));
    }
  }
  return OkStatus();
}

// An object that names its groups, or a list that numbers them.
Status ReadGroups(const JsonValue& groups, const InnerNames& inner, TierRule& rule) {
  if (groups.items.empty()) return groups.Refuse("must list some groups");
  GroupByMember seen;
  // The order of an object's keys means nothing, and editors change it.
  std::vector<JsonValue> sorted = groups.items;
  std::stable_sort(sorted.begin(), sorted.end(), [](const JsonValue& a, const JsonValue& b) {
    return strverscmp(absl::AsciiStrToLower(a.key).c_str(), absl::AsciiStrToLower(b.key).c_str()) <
           0;
  });
  for (const JsonValue& group : sorted) {
    const int index = static_cast<int>(rule.names.size());
    rule.names.push_back(groups.type == JsonValue::Type::kList ? std::to_string(index) : group.key);
    if (!seen.try_emplace(absl::AsciiStrToLower(rule.names.back())).second) {
      return group.Refuse("is given twice");
    }
    const size_t before = rule.group_of.size();
    HCCL_RETURN_IF_ERROR(AddMembers(group, inner, index, rule.group_of));
    if (rule.group_of.size() == before) return group.Refuse("has no members");
  }
  return OkStatus();
}

// A list in another notation would otherwise pass for the name of one host.
Status CheckRanksOrHosts(const JsonValue& groups, const GroupByMember& members) {
  for (const auto& [member, group] : members) {
    if (member.find_first_of(" \t\r\n;:") != std::string::npos || absl::StrContains(member, "..")) {
      return groups.Refuse(
          FormatText("\"%s\" is not a rank or a host; write lists as 0-3,8 or gpu[01-04]", member));
    }
  }
  return OkStatus();
}

// If a file lists ranks, it must list every rank from 0 up.
Status CountRanks(const JsonValue& list, const GroupByMember& ranks, Description& into) {
  const int count = static_cast<int>(ranks.size());
  for (int rank = 0; rank < count; ++rank) {
    if (!ranks.contains(std::to_string(rank))) {
      return list.Refuse(FormatText("rank %d is missing", rank));
    }
  }
  if (into.ranks != 0 && into.ranks != count) {
    return list.Refuse(FormatText("lists %d ranks, not %d", count, into.ranks));
  }
  into.ranks = count;
  return OkStatus();
}

// Groups that have names must all be in the next tier, and nothing else.
Status CheckMembers(const JsonValue& groups, const TierRule& inner, GroupByMember members) {
  for (const std::string& name : inner.names) {
    if (members.erase(absl::AsciiStrToLower(name)) == 0) {
      return groups.Refuse(FormatText("%s \"%s\" is in none of them", inner.name, name));
    }
  }
  if (inner.is_host || members.empty() || (inner.names.empty() && AreNumbers(members))) {
    return OkStatus();
  }
  return groups.Refuse(FormatText("there is no %s \"%s\"", inner.name, members.begin()->first));
}

Status AddTier(const JsonValue& object, Description& into) {
  HCCL_RETURN_IF_ERROR(object.ExpectKeys(
      {"name", "size", "groups", "bandwidth", "latency", "count", "message", "per", "comment"}));
  HCCL_ASSIGN_OR_RETURN(const JsonValue* name, object.Get("name"));
  if (name->text.empty()) return name->Refuse("must be some text");
  TierRule rule = {{name->text}};
  HCCL_ASSIGN_OR_RETURN(rule.link, ReadLink(object));
  const auto is_rank = [](absl::string_view text) {
    return ParseChoice(text, std::array{"member", "rank"});
  };
  HCCL_RETURN_IF_ERROR(object.Read("per", is_rank, rule.per_rank));
  HCCL_RETURN_IF_ERROR(object.Read("size", UpTo(kMaxDescribedRanks), rule.size));

  if (const JsonValue* groups = object.Find("groups")) {
    if (rule.size != 0) return object.Refuse("has both \"size\" and \"groups\"");
    const InnerNames inner = into.tiers.empty() ? InnerNames() : InnerNames(into.tiers.back());
    HCCL_RETURN_IF_ERROR(ReadGroups(*groups, inner, rule));
    if (into.tiers.empty() || into.tiers.back().is_host) {
      HCCL_RETURN_IF_ERROR(CheckRanksOrHosts(*groups, rule.group_of));
    }
    if (into.tiers.empty() && !AreNumbers(rule.group_of)) into.tiers.push_back(HostTier());
    HCCL_RETURN_IF_ERROR(into.tiers.empty()
                             ? CountRanks(*groups, rule.group_of, into)
                             : CheckMembers(*groups, into.tiers.back(), rule.group_of));
  }
  if (into.tiers.empty()) {
    rule.per_rank = true;
    rule.is_host =
        absl::EqualsIgnoreCase(rule.name, "host") && rule.size == 0 && rule.names.empty();
  }
  for (const TierRule& other : into.tiers) {
    if (absl::EqualsIgnoreCase(other.name, rule.name)) return name->Refuse("another tier has it");
  }
  into.tiers.push_back(std::move(rule));
  if (into.tiers.size() > kMaxTiers) {
    return object.Refuse(FormatText("there are more than %d tiers", kMaxTiers));
  }
  return OkStatus();
}

Status ReadGrid(const JsonValue& object, bool wraps, Description& into) {
  HCCL_RETURN_IF_ERROR(object.ExpectKeys(
      {"extents", "nodes", "bandwidth", "latency", "count", "message", "comment"}));
  HCCL_ASSIGN_OR_RETURN(const JsonValue* extents, object.Get("extents"));
  const auto text_of = [](std::string* out, const JsonValue& item) { out->append(item.text); };
  const StatusOr<std::vector<int>> parsed =
      ParseExtents(extents->text + absl::StrJoin(extents->items, "x", text_of));
  if (!parsed.ok()) return WithContext(parsed.status(), extents->place);
  if (parsed->size() > kMaxAxes) return extents->Refuse("must be one to three numbers");
  into.grid = {*parsed, wraps};
  const int nodes = into.grid->nodes();
  if (into.ranks != 0 && into.ranks != nodes) {
    return extents->Refuse(FormatText("make %d ranks, not %d", nodes, into.ranks));
  }
  into.ranks = nodes;

  TierRule& rule = into.tiers.emplace_back(TierRule{{wraps ? "torus" : "mesh"}});
  HCCL_ASSIGN_OR_RETURN(rule.link, ReadLink(object));
  const JsonValue* list = object.Find("nodes");
  if (list == nullptr) return OkStatus();
  HCCL_RETURN_IF_ERROR(AddMembers(*list, {}, -1, rule.group_of));
  if (std::ssize(rule.group_of) != nodes) {
    return list->Refuse(FormatText("lists %d, not %d", rule.group_of.size(), nodes));
  }
  into.names_hosts = !AreNumbers(rule.group_of);
  return into.names_hosts ? OkStatus() : CountRanks(*list, rule.group_of, into);
}

}  // namespace

StatusOr<LinkSpec> ReadLink(const JsonValue& object) {
  LinkSpec link;
  HCCL_RETURN_IF_ERROR(object.Get("bandwidth").status());
  HCCL_RETURN_IF_ERROR(object.Read("bandwidth", ParseBandwidth, link.bandwidth));
  HCCL_RETURN_IF_ERROR(object.Get("latency").status());
  HCCL_RETURN_IF_ERROR(object.Read("latency", ParseLatency, link.latency_ps));
  HCCL_RETURN_IF_ERROR(object.Read("message", ParseLatency, link.message_ps));
  HCCL_RETURN_IF_ERROR(object.Read("count", UpTo(kMaxLinkCount), link.count));
  return link;
}

StatusOr<Description> ReadDescriptionFile(const std::string& path) {
  HCCL_ASSIGN_OR_RETURN(const JsonValue root, ReadJsonFile(path, kVersion));
  HCCL_RETURN_IF_ERROR(
      root.ExpectKeys({"version", "name", "comment", "ranks", "tiers", "torus", "mesh"}));
  Description description = {path};
  HCCL_RETURN_IF_ERROR(root.Read("ranks", UpTo(kMaxDescribedRanks), description.ranks));
  const std::array kinds = {root.Find("tiers"), root.Find("torus"), root.Find("mesh")};
  if (std::count(kinds.begin(), kinds.end(), nullptr) != 2) {
    return root.Refuse("it must have one of \"tiers\", \"torus\" and \"mesh\"");
  }
  const auto [tiers, torus, mesh] = kinds;
  if (tiers == nullptr) {
    HCCL_RETURN_IF_ERROR(
        ReadGrid(torus != nullptr ? *torus : *mesh, torus != nullptr, description));
    return description;
  }
  if (tiers->type != JsonValue::Type::kList || tiers->items.empty()) {
    return tiers->Refuse("must be a list of tiers, the innermost first");
  }
  for (const JsonValue& tier : tiers->items) HCCL_RETURN_IF_ERROR(AddTier(tier, description));
  return description;
}

}  // namespace hccl
