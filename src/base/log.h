// Messages on standard error, filtered by HCCL_DEBUG.
#pragma once

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "base/format.h"

namespace hccl {

enum class LogLevel : uint8_t { kNone, kWarn, kInfo, kTrace };

void SetLogLevel(LogLevel level);
bool Logs(LogLevel level);
// Writes the line whatever level HCCL_DEBUG has set.
void WriteLog(LogLevel level, absl::string_view message);

namespace internal {

// A short line needs no allocation, so destructors may log. A long one is cut if memory runs out.
class LogLine {
 public:
  explicit LogLine(LogLevel level);
  void Write();

 private:
  friend void AbslFormatFlush(LogLine* line, absl::string_view part) { line->Append(part); }
  void Append(absl::string_view part);

  absl::InlinedVector<char, 512> text_;
};

template <typename... Args>
[[gnu::cold, gnu::noinline]] void FormatLog(LogLevel level, const absl::FormatSpec<Args...>& format,
                                            const Args&... args) {
  LogLine line(level);
  absl::Format(&line, format, args...);
  line.Write();
}

}  // namespace internal

template <typename... Args>
void Log(LogLevel level, const absl::FormatSpec<Args...>& format, const Args&... args) {
  if (Logs(level)) internal::FormatLog(level, format, args...);
}

}  // namespace hccl
