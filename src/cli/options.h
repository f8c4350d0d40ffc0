// Parsing that the subcommands share. Each error names the option at fault.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "algos/algorithm.h"
#include "base/parse.h"
#include "base/status.h"

namespace hccl {

template <typename T>
StatusOr<T> ForOption(const char* option, StatusOr<T> parsed) {
  if (!parsed.ok()) return WithContext(parsed.status(), option);
  return parsed;
}

StatusOr<int> ParseInt(const char* option, absl::string_view text, int min, int max);

// `names` lists the enumerators in order.
template <typename Enum>
StatusOr<Enum> ParseEnum(const char* option, absl::string_view text,
                         std::span<const char* const> names) {
  HCCL_ASSIGN_OR_RETURN(const size_t index, ForOption(option, ParseChoice(text, names)));
  return static_cast<Enum>(index);
}

// Returns the algorithms that match the collective and the name, either of which may be absent. The
// result is never empty.
StatusOr<std::vector<const Algorithm*>> FindAlgorithms(std::optional<Kind> kind,
                                                       const std::optional<std::string>& name);

// Parses "8", "1-33" or "2,4,16-20".
StatusOr<std::set<int>> ParseRankCounts(absl::string_view text, int most);

}  // namespace hccl
