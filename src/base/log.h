// Messages on standard error, filtered by HCCL_DEBUG.
#pragma once

#include <cstdint>
#include <string>

#include "base/format.h"

namespace hccl {

enum class LogLevel : uint8_t { kNone, kWarn, kInfo, kTrace };

void SetLogLevel(LogLevel level);
bool Logs(LogLevel level);
void WriteLog(LogLevel level, const std::string& message);

template <typename... Args>
void Log(LogLevel level, const absl::FormatSpec<Args...>& format, const Args&... args) {
  if (Logs(level)) WriteLog(level, FormatText(format, args...));
}

}  // namespace hccl
