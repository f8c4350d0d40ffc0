#include "topology/name_list.h"

#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace hccl {
namespace {

constexpr size_t kMaxNameBytes = 255;

struct Numbers {
  uint32_t first;
  uint32_t last;
  int width;
};

// "7" or "07-12".
std::optional<Numbers> ParseNumbers(absl::string_view text) {
  const std::vector<absl::string_view> ends = absl::StrSplit(text, absl::MaxSplits('-', 1));
  Numbers numbers = {.width = static_cast<int>(absl::StripAsciiWhitespace(ends[0]).size())};
  if (!absl::SimpleAtoi(ends.front(), &numbers.first) ||
      !absl::SimpleAtoi(ends.back(), &numbers.last)) {
    return std::nullopt;
  }
  return numbers;
}

class Expansion {
 public:
  explicit Expansion(size_t most) : most_(most) {}

  Status AddWord(absl::string_view word) {
    const std::optional<Numbers> numbers = ParseNumbers(word);
    return numbers ? AddEach("", *numbers, "") : Add("", word);
  }
  Status AddName(absl::string_view name) { return Add(std::string(name), ""); }

  std::vector<std::string> Take() { return std::move(names_); }

 private:
  // `rest` may have ranges in brackets.
  Status Add(const std::string& start, absl::string_view rest) {
    const size_t open = std::min(rest.find('['), rest.size());
    const size_t close = std::min(rest.find(']'), rest.size());
    const std::string name = absl::StrCat(start, rest.substr(0, open));
    if (name.size() > kMaxNameBytes) {
      return Error(hcclInvalidArgument, "a name is longer than %d bytes", kMaxNameBytes);
    }
    if (open == close) {
      if (names_.size() == most_) return Error(hcclInvalidArgument, "there are too many names");
      names_.push_back(name);
      return OkStatus();
    }
    if (close < open || close == rest.size()) {
      return Error(hcclInvalidArgument, "the brackets in \"%s\" do not match", rest);
    }
    for (const absl::string_view range :
         absl::StrSplit(rest.substr(open + 1, close - open - 1), ',')) {
      const std::optional<Numbers> numbers = ParseNumbers(range);
      if (!numbers) return Error(hcclInvalidArgument, "\"%s\" is not a range such as 01-16", range);
      HCCL_RETURN_IF_ERROR(AddEach(name, *numbers, rest.substr(close + 1)));
    }
    return OkStatus();
  }

  Status AddEach(const std::string& start, const Numbers& numbers, absl::string_view rest) {
    if (numbers.first > numbers.last) {
      return Error(hcclInvalidArgument, "%d-%d runs backwards", numbers.first, numbers.last);
    }
    for (uint64_t number = numbers.first; number <= numbers.last; ++number) {
      HCCL_RETURN_IF_ERROR(Add(FormatText("%s%0*d", start, numbers.width, number), rest));
    }
    return OkStatus();
  }

  const size_t most_;
  std::vector<std::string> names_;
};

}  // namespace

StatusOr<std::vector<std::string>> ExpandNames(absl::string_view text, size_t most,
                                               absl::FunctionRef<bool(absl::string_view)> is_name) {
  if (!text.empty() && is_name(text)) return std::vector{std::string(text)};
  const std::string plain = absl::StrReplaceAll(text, {{"\u2013", "-"}, {"\u00a0", " "}});
  Expansion expansion(most);
  bool in_brackets = false;
  for (size_t begin = 0, end = 0; end <= plain.size(); ++end) {
    if (plain[end] == '[' || plain[end] == ']') in_brackets = plain[end] == '[';
    if (end < plain.size() && (in_brackets || plain[end] != ',')) continue;
    const absl::string_view word =
        absl::StripAsciiWhitespace(absl::string_view(plain).substr(begin, end - begin));
    if (!word.empty()) {
      HCCL_RETURN_IF_ERROR(is_name(word) ? expansion.AddName(word) : expansion.AddWord(word));
    }
    begin = end + 1;
  }
  return expansion.Take();
}

std::string AbbreviateRanks(std::span<const int> ranks) {
  std::string text;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    absl::StrAppend(&text, text.empty() ? "" : ",", ranks[first]);
    if (last > first) absl::StrAppend(&text, "-", ranks[last]);
  }
  return text;
}

}  // namespace hccl
