#include "control/pmix.h"

#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/strings/match.h"
#include "base/mutex.h"
#include "base/process.h"
#include "base/running_clock.h"
#include "base/shared_library.h"

namespace hccl {
namespace pmix {
namespace {

// The part of the PMIx standard's ABI that is used here. It is spelt out so that a build made
// without PMIx's headers still works under mpirun.
struct Process {
  std::array<char, 256> job{};
  uint32_t rank = 0;
};
struct Value {
  uint16_t type = 0;
  union {
    struct {
      char* data;
      size_t size;
    } bytes;
    bool flag;
    uint32_t uint32;
    std::array<uint64_t, 3> largest{};
  };
};
struct Info {
  std::array<char, 512> key{};
  uint32_t flags = 0;
  Value value;
};
constexpr uint16_t kBool = 1;
constexpr uint16_t kUint32 = 14;
constexpr uint16_t kByteObject = 27;
constexpr uint8_t kGlobal = 3;
constexpr uint32_t kAllRanks = UINT32_MAX - 1;
constexpr int kDoneAtOnce = -157;

struct Library {
  const char* (*version)();
  const char* (*error_string)(int);
  int (*init)(Process*, Info*, size_t);
  int (*finalize)(const Info*, size_t);
  int (*put)(uint8_t, const char*, Value*);
  int (*commit)();
  int (*fence)(const Process*, size_t, const Info*, size_t, void (*)(int, void*), void*);
  int (*get)(const Process*, const char*, const Info*, size_t, Value**);

  Status Check(const char* call, int result) const {
    if (result == 0) return OkStatus();
    return Error(hcclSystemError, "%s failed: %s", call, error_string(result));
  }
};

StatusOr<Library> Load(int scope) {
  StatusOr<SharedLibrary> file = SharedLibrary::Open("libpmix.so.2", scope);
  if (!file.ok()) return Error(hcclSystemError, "libpmix.so.2 cannot be loaded");
  Library library{};
  file->Need(library.version, "PMIx_Get_version");
  file->Need(library.error_string, "PMIx_Error_string");
  file->Need(library.init, "PMIx_Init");
  file->Need(library.finalize, "PMIx_Finalize");
  file->Need(library.put, "PMIx_Put");
  file->Need(library.commit, "PMIx_Commit");
  file->Need(library.fence, "PMIx_Fence_nb");
  file->Need(library.get, "PMIx_Get");
  if (file->missing() == nullptr) return library;
  return Error(hcclSystemError, "libpmix.so.2 lacks a function of PMIx 2");
}

constexpr char kKey[] = "hccl.host.v1";

class Client final : public KeyValueStore {
 public:
  Status Connect() {
    // Its plug-ins look for its symbols in the global scope.
    HCCL_ASSIGN_OR_RETURN(library_, Load(RTLD_GLOBAL));
    HCCL_RETURN_IF_ERROR(library_.Check("PMIx_Init", library_.init(&self_, nullptr, 0)));
    initialized_ = true;
    everyone_ = {self_.job, kAllRanks};
    HCCL_ASSIGN_OR_RETURN(const OwnedValue size, Get(everyone_, "pmix.job.size"));
    if (size->type != kUint32) return Error(hcclSystemError, "PMIx does not give the job's size");
    ranks_ = static_cast<int>(size->uint32);
    return OkStatus();
  }

  void Finalize() {
    if (std::exchange(initialized_, false)) library_.finalize(nullptr, 0);
  }

  // A later MPI_Init fails on a library before version 5 that has been shut down once, and on one
  // of version 5 that is still up.
  void Release() override {
    const absl::string_view version = library_.version();  // "OpenPMIx 4.2.2 (PMIx Standard: ...".
    const size_t digit = version.find_first_of("0123456789");
    if (digit != absl::string_view::npos && std::strtol(&version[digit], nullptr, 10) >= 5)
      Finalize();
  }

  // Servers cache values, and leave a rank that has once finalized out of later fences.
  std::string FileForLaterPrograms() const override {
    const std::optional<std::string> folder = EnvironmentValue("PMIX_SERVER_TMPDIR");
    const std::string job = EnvironmentValue("PMIX_SERVER_URI2").value_or("") + self_.job.data();
    return folder ? FormatText("%s/hccl-%x-%d", *folder, std::hash<std::string>()(job), rank())
                  : "";
  }

  int rank() const override { return static_cast<int>(self_.rank); }
  int ranks() const override { return ranks_; }

  Status Exchange(const std::string& bytes, std::chrono::milliseconds timeout) override {
    std::string copy = bytes;
    Value value = {.type = kByteObject};
    value.bytes = {copy.data(), copy.size()};
    HCCL_RETURN_IF_ERROR(library_.Check("PMIx_Put", library_.put(kGlobal, kKey, &value)));
    HCCL_RETURN_IF_ERROR(library_.Check("PMIx_Commit", library_.commit()));

    collect_.value.type = kBool;
    collect_.value.flag = true;
    const auto end = [](int result, void* context) {
      auto* self = static_cast<Client*>(context);
      const MutexLock lock(self->mutex_);
      self->fence_result_ = result;
      self->fence_ended_.NotifyAll();
    };
    const int begun = library_.fence(&everyone_, 1, &collect_, 1, end, this);
    if (begun == kDoneAtOnce) return OkStatus();
    HCCL_RETURN_IF_ERROR(library_.Check("PMIx_Fence", begun));
    const RunningClock::time_point deadline = RunningClock::now() + timeout;
    const MutexLock lock(mutex_);
    while (!fence_result_) {
      if (!fence_ended_.WaitUntil(mutex_, deadline))
        return Error(hcclTimeout, "PMIx_Fence timed out");
    }
    return library_.Check("PMIx_Fence", *fence_result_);
  }

  StatusOr<std::string> Read(int rank) override {
    HCCL_ASSIGN_OR_RETURN(const OwnedValue value,
                          Get({self_.job, static_cast<uint32_t>(rank)}, kKey));
    return value->type == kByteObject ? std::string(value->bytes.data, value->bytes.size) : "";
  }

 private:
  using OwnedValue = std::shared_ptr<Value>;

  StatusOr<OwnedValue> Get(const Process& process, const char* key) const {
    Value* value = nullptr;
    HCCL_RETURN_IF_ERROR(
        library_.Check("PMIx_Get", library_.get(&process, key, nullptr, 0, &value)));
    return OwnedValue(value, [](Value* owned) {
      if (owned->type == kByteObject) std::free(owned->bytes.data);
      std::free(owned);
    });
  }

  Library library_{};
  bool initialized_ = false;
  Process self_;
  int ranks_ = 0;
  // A fence that timed out may still end, so what it uses lasts as long as the process.
  Process everyone_;
  Info collect_ = {.key = {"pmix.collect"}};
  Mutex mutex_;
  CondVar fence_ended_;
  std::optional<int> fence_result_ ABSL_GUARDED_BY(mutex_);
};

struct Once {
  std::once_flag flag;
  Client client;
  Status status;
};

}  // namespace
}  // namespace pmix

StatusOr<KeyValueStore*> ConnectToPmix(bool same_version) {
  if (!EnvironmentValue("PMIX_NAMESPACE") || !EnvironmentValue("PMIX_RANK")) {
    return Error(hcclSystemError, "it offers no PMIx server");
  }
  HCCL_ASSIGN_OR_RETURN(const pmix::Library library, pmix::Load(RTLD_LOCAL));
  const std::string server = EnvironmentValue("PMIX_VERSION").value_or("unknown");
  if (same_version && !absl::StrContains(library.version(), server)) {
    return Error(hcclSystemError, "its PMIx is %s, but libpmix.so.2 is %s", server,
                 library.version());
  }
  pmix::Once& once = PerProcess<pmix::Once>();
  std::call_once(once.flag, [&] {
    once.status = once.client.Connect();
    // mpirun fails a process that never finalizes.
    std::atexit([] { PerProcess<pmix::Once>().client.Finalize(); });
  });
  HCCL_RETURN_IF_ERROR(once.status);
  return &once.client;
}

}  // namespace hccl
