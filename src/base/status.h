// Failures are absl::Status values, made by the functions here so that each maps to one
// hcclResult_t. Bugs are HCCL_CHECKs.
#pragma once

#include <cerrno>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/format.h"
#include "hccl/hccl.h"

namespace hccl {

using absl::OkStatus;
using absl::Status;
using absl::StatusOr;

Status MakeError(hcclResult_t result, const std::string& message);
hcclResult_t ResultOf(const Status& status);

// Out of line, so that a check costs its caller only a branch.
template <typename... Args>
[[gnu::cold, gnu::noinline]] Status Error(hcclResult_t result,
                                          const absl::FormatSpec<Args...>& format,
                                          const Args&... args) {
  return MakeError(result, FormatText(format, args...));
}

// An hcclSystemError that reads "<what>: <text of the error number>", with a remedy if one is
// known.
Status SystemError(absl::string_view what, int error_number = errno);

// `status` with "<context>: " in front of its message.
Status WithContext(const Status& status, absl::string_view context);

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace hccl

#define HCCL_CHECK(condition)                  \
  (__builtin_expect(!!(condition), 1) ? void() \
                                      : ::hccl::CheckFailed(#condition, __FILE__, __LINE__))

// Without the hint, a compiler takes the code after a few checks for rare, and makes it small and
// slow.
#define HCCL_RETURN_IF_ERROR(expression)                                   \
  do {                                                                     \
    if (::hccl::Status failure = (expression); !failure.ok()) [[unlikely]] \
      return failure;                                                      \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define HCCL_JOIN_INNER(a, b) a##b
#define HCCL_JOIN(a, b) HCCL_JOIN_INNER(a, b)
#define HCCL_ASSIGN_OR_RETURN(target, expression)                                         \
  auto HCCL_JOIN(outcome_, __LINE__) = (expression);                                      \
  if (!HCCL_JOIN(outcome_, __LINE__).ok()) return HCCL_JOIN(outcome_, __LINE__).status(); \
  target = *std::move(HCCL_JOIN(outcome_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
