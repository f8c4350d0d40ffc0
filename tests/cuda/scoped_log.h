// Waits for states and log lines that the library's own threads bring about.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <functional>
#include <string>
#include <thread>

namespace hccl::test {

inline bool BecomesTrue(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

// Takes the place of standard error. Unlike GoogleTest's capture, it can be read meanwhile.
class ScopedLog {
 public:
  ScopedLog() { dup2(file_, STDERR_FILENO); }
  ScopedLog(const ScopedLog&) = delete;
  ~ScopedLog() {
    dup2(saved_, STDERR_FILENO);
    // A sanitizer's report must not be lost.
    std::fputs(Text().c_str(), stderr);
    close(saved_);
    close(file_);
  }

  std::string Text() const {
    std::string text;
    std::getline(std::ifstream("/proc/self/fd/" + std::to_string(file_)), text, '\0');
    return text;
  }
  testing::AssertionResult Shows(const std::string& part) const {
    if (BecomesTrue([&] { return Text().find(part) != std::string::npos; }))
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the log has only: " << Text();
  }

 private:
  const int file_ = memfd_create("log", MFD_CLOEXEC);
  const int saved_ = dup(STDERR_FILENO);
};

}  // namespace hccl::test
