#include "base/parse.h"

#include <array>
#include <cmath>
#include <cstring>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace hccl {
namespace {

struct Unit {
  const char* spellings;
  double factor;
};

std::string Clean(absl::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
}

std::string Squeeze(absl::string_view text) {
  return absl::StrReplaceAll(Clean(text), {{"-", ""}, {"_", ""}});
}

// A number that is not negative, times its unit's factor.
std::optional<double> ParseQuantity(absl::string_view text, std::span<const Unit> units) {
  const std::string clean = Clean(text);
  const size_t digits = std::min(clean.find_first_not_of("0123456789."), clean.size());
  double number = 0;
  if (!absl::SimpleAtod(clean.substr(0, digits), &number)) return std::nullopt;
  const std::string suffix = Clean(clean.substr(digits));
  for (const Unit& unit : units) {
    for (const absl::string_view spelling : absl::StrSplit(unit.spellings, ',')) {
      if (spelling == suffix) return number * unit.factor;
    }
  }
  return std::nullopt;
}

Status Refuse(absl::string_view text, absl::string_view accepted) {
  return Error(hcclInvalidArgument, "\"%s\" is not %s", absl::StripAsciiWhitespace(text), accepted);
}

// Text pasted from a data sheet has typographic spaces and micro signs.
std::string Plain(absl::string_view text) {
  return absl::StrReplaceAll(
      text, {{"\u00a0", " "}, {"\u2009", " "}, {"\u202f", " "}, {"\u00b5", "u"}, {"\u03bc", "u"}});
}

// Bits in the unit that follows a bandwidth's prefix, or 0 if that is in doubt. A lone "b" or "B"
// counts only if the letters around it show that the text is case-sensitive.
int BitsIn(absl::string_view unit, bool prefix_is_cased) {
  const std::string lower = absl::AsciiStrToLower(unit);
  for (const char* per_second : {"/s", "ps", "/sec", "/second"}) {
    if (!absl::EndsWith(lower, per_second)) continue;
    const std::string word = lower.substr(0, lower.size() - std::strlen(per_second));
    if (word == "bit" || word == "bits") return 1;
    if (word == "byte" || word == "bytes") return 8;
    if (word == "b" && prefix_is_cased && unit.substr(1) == per_second) {
      return unit[0] == 'b' ? 1 : 8;
    }
  }
  return 0;
}

std::string WithUnit(double value, double step, std::span<const char* const> units) {
  size_t unit = 0;
  for (; value >= step && unit + 1 < units.size(); ++unit) value /= step;
  return FormatText("%.4g %s", value, units[unit]);
}

}  // namespace

StatusOr<int64_t> ParseInteger(absl::string_view text, int64_t min, int64_t max) {
  int64_t value = 0;
  if (absl::SimpleAtoi(text, &value) && value >= min && value <= max) return value;
  return Refuse(text, FormatText("a whole number from %d to %d", min, max));
}

StatusOr<bool> ParseBool(absl::string_view text) {
  const std::string clean = Clean(text);
  bool value = clean == "on";
  if (value || clean == "off" || absl::SimpleAtob(clean, &value)) return value;
  return Refuse(text, "one of 0, 1, false, true, no, yes, off, on");
}

StatusOr<uint64_t> ParseBytes(absl::string_view text) {
  static constexpr Unit kUnits[] = {{",b,byte,bytes", 1},
                                    {"k,kb,ki,kib", 0x1p10},
                                    {"m,mb,mi,mib", 0x1p20},
                                    {"g,gb,gi,gib", 0x1p30},
                                    {"t,tb,ti,tib", 0x1p40}};
  const std::optional<double> bytes = ParseQuantity(text, kUnits);
  if (bytes && *bytes <= 0x1p50 && (*bytes >= 1024 || *bytes == std::floor(*bytes))) {
    return static_cast<uint64_t>(*bytes);
  }
  return Refuse(text, "a size such as 4096, 64K or 1.5MiB, up to 1024T");
}

StatusOr<std::chrono::milliseconds> ParseDuration(absl::string_view text) {
  static constexpr Unit kUnits[] = {{"ms,msec,millisecond,milliseconds", 1},
                                    {",s,sec,secs,second,seconds", 1e3},
                                    {"m,min,mins,minute,minutes", 60e3},
                                    {"h,hr,hour,hours", 3600e3}};
  const std::optional<double> ms = ParseQuantity(text, kUnits);
  if (ms && *ms >= 1 && *ms <= 8760 * 3600e3) return std::chrono::milliseconds(std::llround(*ms));
  return Refuse(text, "a time such as 30, 500ms, 30s, 10min or 2h, from 1ms to 8760h");
}

StatusOr<int64_t> ParseBandwidth(absl::string_view text) {
  const std::string clean = absl::StrReplaceAll(Plain(text), {{" ", ""}, {"\t", ""}});
  const size_t digits = std::min(clean.find_first_not_of("0123456789."), clean.size());
  double value = 0;
  if (!absl::SimpleAtod(clean.substr(0, digits), &value) || clean.find(',') != std::string::npos) {
    return Refuse(text, "a bandwidth such as 400Gb/s or 12.5 GB/s");
  }
  absl::string_view unit = absl::string_view(clean).substr(digits);
  bool prefix_is_cased = true;
  const size_t power = absl::string_view("kmgtp").find(absl::ascii_tolower(clean[digits]));
  if (power != absl::string_view::npos) {
    prefix_is_cased = unit[0] == 'k' || absl::ascii_isupper(unit[0]);
    const bool binary = absl::StartsWithIgnoreCase(unit.substr(1), "i");
    for (size_t i = 0; i <= power; ++i) value *= binary ? 1024 : 1000;
    unit.remove_prefix(binary ? 2 : 1);
  }
  const int bits = BitsIn(unit, prefix_is_cased);
  if (bits == 0 && value != 0) {
    return Refuse(text, "clearly bits or bytes a second; write Gb/s or Gbit/s, or else GB/s");
  }
  value = value * bits / 8;
  if (value < 1e3 || value > 1e15) return Refuse(text, "a bandwidth from 1 kB/s to 1 PB/s");
  return std::llround(value);
}

StatusOr<int64_t> ParseLatency(absl::string_view text) {
  static constexpr Unit kUnits[] = {{"ps", 1},
                                    {"ns,nsec,nanosecond,nanoseconds", 1e3},
                                    {"us,usec,microsecond,microseconds", 1e6},
                                    {"ms,msec,millisecond,milliseconds", 1e9},
                                    {"s,sec,second,seconds", 1e12}};
  const std::optional<double> ps = Clean(text) == "0" ? 0 : ParseQuantity(Plain(text), kUnits);
  if (ps && *ps <= 10e12) return std::llround(*ps);
  return Refuse(text, "a time with its unit, such as 500ns, 1.5us or 2ms, up to 10s");
}

StatusOr<int64_t> ParseDistance(absl::string_view text) {
  static constexpr Unit kUnits[] = {{"m", 1}, {"km", 1e3}};
  const std::optional<double> metres = ParseQuantity(Plain(text), kUnits);
  if (metres && *metres <= 40e6) return std::llround(*metres);
  return Refuse(text, "a distance with its unit, such as 500m or 10km, up to 40000km");
}

StatusOr<size_t> ParseChoice(absl::string_view text, std::span<const char* const> names) {
  const std::string wanted = Squeeze(text);
  for (size_t i = 0; i < names.size(); ++i) {
    if (Squeeze(names[i]) == wanted) return i;
  }
  return Refuse(text, "one of " + absl::StrJoin(names, ", "));
}

std::string Counted(uint64_t number, const char* noun) {
  return FormatText("%d %s%s", number, noun, number == 1 ? "" : "s");
}

std::string FormatBytes(uint64_t bytes) {
  return WithUnit(static_cast<double>(bytes), 1024,
                  std::array{"B", "KiB", "MiB", "GiB", "TiB", "PiB"});
}

std::string FormatBandwidth(double bytes_per_second) {
  return WithUnit(bytes_per_second, 1000,
                  std::array{"B/s", "kB/s", "MB/s", "GB/s", "TB/s", "PB/s"});
}

std::string FormatLatency(double picoseconds) {
  return WithUnit(picoseconds / 1000, 1000, std::array{"ns", "us", "ms", "s"});
}

}  // namespace hccl
