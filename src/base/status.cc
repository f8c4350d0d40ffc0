#include "base/status.h"

#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace hccl {
namespace {

constexpr std::pair<hcclResult_t, absl::StatusCode> kCodes[] = {
    {hcclSuccess, absl::StatusCode::kOk},
    {hcclUnhandledCudaError, absl::StatusCode::kResourceExhausted},
    {hcclSystemError, absl::StatusCode::kUnknown},
    {hcclInvalidArgument, absl::StatusCode::kInvalidArgument},
    {hcclInvalidUsage, absl::StatusCode::kFailedPrecondition},
    {hcclRemoteError, absl::StatusCode::kUnavailable},
    {hcclTimeout, absl::StatusCode::kDeadlineExceeded},
    {hcclMismatch, absl::StatusCode::kDataLoss},
    {hcclAborted, absl::StatusCode::kAborted},
};

}  // namespace

Status MakeError(hcclResult_t result, const std::string& message) {
  for (const auto& [known, code] : kCodes) {
    if (known == result && result != hcclSuccess) return {code, message};
  }
  return absl::InternalError(message);
}

hcclResult_t ResultOf(const Status& status) {
  for (const auto& [result, code] : kCodes) {
    if (code == status.code()) return result;
  }
  return hcclInternalError;
}

Status SystemError(absl::string_view what, int error_number) {
  return Error(hcclSystemError, "%s: %s%s", what, std::generic_category().message(error_number),
               error_number == EMFILE ? " (raise the limit with `ulimit -n`)" : "");
}

Status WithContext(const Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return {status.code(), FormatText("%s: %s", context, status.message())};
}

void CheckFailed(const char* condition, const char* file, int line) {
  absl::FPrintF(stderr, "hccl: bug at %s:%d: %s is false\n", file, line, condition);
  std::abort();
}

}  // namespace hccl
