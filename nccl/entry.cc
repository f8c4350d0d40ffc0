#include "nccl/entry.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "base/log.h"
#include "base/mutex.h"
#include "base/process.h"
#include "nccl/variables.h"

namespace hccl::nccl {
namespace {

using Message = std::array<char, 1024>;

// As in NCCL there is one for the process: PyTorch asks on another thread than the one that failed.
struct LastError {
  Mutex mutex;
  Message text ABSL_GUARDED_BY(mutex) = {};
};

ncclResult_t Translate(hcclResult_t result) {
  switch (result) {
    case hcclTimeout:
      return ncclRemoteError;
    case hcclMismatch:
    case hcclAborted:
      return ncclInvalidUsage;
    default:
      return static_cast<ncclResult_t>(result);
  }
}

// Such an error says which rank died, was late or made another call.
bool NamesCulprit(const Status& error) {
  const hcclResult_t result = ResultOf(error);
  return result == hcclRemoteError || result == hcclTimeout || result == hcclMismatch;
}

}  // namespace

Status Outcome(hcclResult_t result) {
  return result == hcclSuccess ? OkStatus() : MakeError(result, hcclGetLastError(nullptr));
}

// None of hccl's errors has this code.
Status InProgress() { return absl::OutOfRangeError("in progress"); }

Status Required(const void* pointer, const char* name) {
  return pointer != nullptr ? OkStatus() : Error(hcclInvalidArgument, "%s is NULL", name);
}

ncclResult_t Report(const char* function, const Status& status) {
  if (status.ok()) return ncclSuccess;
  if (status == InProgress()) return ncclInProgress;
  Message text = {};
  absl::SNPrintF(text.data(), text.size(), "%s, on hccl: %s", function, status.message());
  auto& last = PerProcess<LastError>();
  const MutexLock lock(last.mutex);
  // Some programs, nccl-tests among them, never show the message. Others poll for the same one.
  if (text != last.text && (NamesCulprit(status) || ChosenVerbosity() >= Verbosity::kErrors)) {
    WriteLog(LogLevel::kWarn, text.data());
  }
  last.text = text;
  return Translate(ResultOf(status));
}

void Announce() {
  static std::atomic<bool> announced = false;
  if (announced.load() || ChosenVerbosity() == Verbosity::kNone || announced.exchange(true)) return;
  Dl_info self = {};
  dladdr(&announced, &self);
  absl::FPrintF(stderr, "NCCL version %d.%d.%d is hccl %d.%d.%d, from %s\n", kNcclVersion / 10000,
                kNcclVersion / 100 % 100, kNcclVersion % 100, HCCL_MAJOR, HCCL_MINOR, HCCL_PATCH,
                self.dli_fname);
}

}  // namespace hccl::nccl

using namespace hccl;
using namespace hccl::nccl;

ncclResult_t ncclGetVersion(int* version) {
  return Enter(__func__, [&] {
    Announce();
    HCCL_RETURN_IF_ERROR(Required(version, "version"));
    *version = kNcclVersion;
    return OkStatus();
  });
}
HCCL_NCCL_ALIAS(ncclGetVersion);

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "a peer died, left, failed or timed out";
  if (result < ncclSuccess || result > ncclInProgress) return "unknown result";
  return hcclGetErrorString(static_cast<hcclResult_t>(result));
}
HCCL_NCCL_ALIAS(ncclGetErrorString);

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local Message copy;
  auto& last = PerProcess<LastError>();
  const MutexLock lock(last.mutex);
  copy = last.text;
  return copy.data();
}
HCCL_NCCL_ALIAS(ncclGetLastError);

// hccl reads its settings anew for each communicator.
void ncclResetDebugInit() {}
HCCL_NCCL_ALIAS(ncclResetDebugInit);
