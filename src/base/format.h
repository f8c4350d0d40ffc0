// absl::StrFormat for code that must survive a failed allocation. abseil appends the end of its
// text in a destructor, where std::bad_alloc would end the process.
#pragma once

#include <new>
#include <string>

#include "absl/strings/str_format.h"

namespace hccl {
namespace internal {

struct TextSink {
  std::string& text;
  bool out_of_memory = false;

  friend void AbslFormatFlush(TextSink* sink, absl::string_view part) {
    try {
      sink->text.append(part.data(), part.size());
    } catch (const std::bad_alloc&) {
      sink->out_of_memory = true;
    }
  }
};

}  // namespace internal

template <typename... Args>
void AppendText(std::string* text, const absl::FormatSpec<Args...>& format, const Args&... args) {
  internal::TextSink sink = {*text};
  absl::Format(&sink, format, args...);
  if (sink.out_of_memory) throw std::bad_alloc();
}

template <typename... Args>
std::string FormatText(const absl::FormatSpec<Args...>& format, const Args&... args) {
  std::string text;
  AppendText(&text, format, args...);
  return text;
}

}  // namespace hccl
