#include "base/log.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>

#include "base/write.h"

namespace hccl {
namespace {

std::atomic<LogLevel> threshold{LogLevel::kWarn};

// A full pipe must not block the control thread, because the other ranks would take this one for
// frozen.
bool HasRoomForLine() {
  constexpr int kPatienceMs = 500;
  static std::atomic<bool> was_full{false};
  pollfd error_output = {.fd = STDERR_FILENO, .events = POLLOUT};
  const bool is_full = poll(&error_output, 1, was_full ? 0 : kPatienceMs) == 0;
  was_full = is_full;
  return !is_full;
}

}  // namespace

void SetLogLevel(LogLevel level) { threshold.store(level, std::memory_order_relaxed); }

bool Logs(LogLevel level) { return level <= threshold.load(std::memory_order_relaxed); }

void WriteLog(LogLevel level, absl::string_view message) {
  internal::FormatLog(level, "%s", message);
}

internal::LogLine::LogLine(LogLevel level) {
  absl::Format(this, "hccl[%d]: %s", getpid(), level == LogLevel::kWarn ? "warning: " : "");
}

void internal::LogLine::Append(absl::string_view part) {
  try {
    text_.insert(text_.end(), part.begin(), part.end());
  } catch (const std::bad_alloc&) {
    text_.back() = '\n';
  }
}

// It makes one write, so that the lines of different ranks do not interleave.
void internal::LogLine::Write() {
  Append("\n");
  if (HasRoomForLine()) WriteAll(STDERR_FILENO, {text_.data(), text_.size()});
}

}  // namespace hccl
