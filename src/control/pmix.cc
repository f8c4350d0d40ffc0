#include "control/pmix.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "absl/strings/match.h"
#include "base/process.h"
#include "base/shared_library.h"
#include "control/interfaces.h"
#include "control/message.h"
#include "control/own_address.h"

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
    std::array<uint64_t, 3> largest{};
  };
};
struct Info {
  std::array<char, 512> key{};
  uint32_t flags = 0;
  Value value;
};
constexpr uint16_t kBool = 1;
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
constexpr size_t kMostAddresses = 32;
// Below the ports that Linux hands out by itself, which a rank's own calls might take meanwhile.
constexpr PortChoice kQuietPorts = {20000, 29999};

// What a rank publishes, followed by its Attachments. With none, an error's text follows instead.
struct Notice {
  uint64_t host = 0;
  std::array<char, 32> secret{};  // This and the port are only rank 0's.
  uint32_t port = 0;
  uint32_t addresses = 0;
};
struct Host {
  Notice notice;
  std::vector<Attachment> addresses;
};

StatusOr<std::string> WriteNotice(const Settings& settings, bool first) {
  HCCL_ASSIGN_OR_RETURN(std::vector<LocalInterface> interfaces, AllowedInterfaces(settings));
  interfaces.resize(std::min(interfaces.size(), kMostAddresses));
  Notice notice = {.host = HostKey({}), .addresses = static_cast<uint32_t>(interfaces.size())};
  if (first) {
    if (getentropy(notice.secret.data(), notice.secret.size()) != 0) {
      return SystemError("getentropy");
    }
    const PortChoice allowed = {settings.first_port, settings.last_port};
    HCCL_ASSIGN_OR_RETURN(const Fd trial,
                          interfaces[0]
                              .address.OnAllInterfaces(settings.socket_family)
                              .WithPortChoice(allowed.first != 0 ? allowed : kQuietPorts)
                              .Listen());
    HCCL_ASSIGN_OR_RETURN(const Address bound, Address::OfSocket(trial.get()));
    notice.port = bound.port();
  }
  std::string bytes = BytesOf(notice);
  for (const Attachment& each : interfaces) bytes += BytesOf(each);
  return bytes;
}

// It lasts as long as the process, since a fence that timed out may still end.
struct Fence {
  Process everyone;
  Info collect = {.key = {"pmix.collect"}};
  std::mutex mutex;
  std::condition_variable ended;
  std::optional<int> result;
};

Status Publish(const Library& library, const Process& self, std::string notice,
               std::chrono::milliseconds timeout) {
  Value value = {.type = kByteObject};
  value.bytes = {notice.data(), notice.size()};
  HCCL_RETURN_IF_ERROR(library.Check("PMIx_Put", library.put(kGlobal, kKey, &value)));
  HCCL_RETURN_IF_ERROR(library.Check("PMIx_Commit", library.commit()));

  Fence& fence = PerProcess<Fence>();
  fence.everyone = {self.job, kAllRanks};
  fence.collect.value.type = kBool;
  fence.collect.value.flag = true;
  const auto end = [](int result, void* context) {
    auto* over = static_cast<Fence*>(context);
    const std::lock_guard lock(over->mutex);
    over->result = result;
    over->ended.notify_one();
  };
  const int begun = library.fence(&fence.everyone, 1, &fence.collect, 1, end, &fence);
  if (begun == kDoneAtOnce) return OkStatus();
  HCCL_RETURN_IF_ERROR(library.Check("PMIx_Fence", begun));
  std::unique_lock lock(fence.mutex);
  if (!fence.ended.wait_for(lock, timeout, [&] { return fence.result.has_value(); })) {
    return Error(hcclTimeout, "not all ranks called hcclCommInitFromEnv within %g s (HCCL_TIMEOUT)",
                 std::chrono::duration<double>(timeout).count());
  }
  return library.Check("PMIx_Fence", *fence.result);
}

StatusOr<Host> ReadNotice(const Library& library, const Process& process) {
  Value* value = nullptr;
  HCCL_RETURN_IF_ERROR(library.Check("PMIx_Get", library.get(&process, kKey, nullptr, 0, &value)));
  std::string copy;
  if (value->type == kByteObject) {
    copy.assign(value->bytes.data, value->bytes.size);
    std::free(value->bytes.data);
  }
  std::free(value);
  absl::string_view bytes = copy;
  Host host = {Take<Notice>(bytes).value_or(Notice{})};
  if (host.notice.addresses == 0) {
    return Error(hcclRemoteError, "rank %d cannot start: %s", process.rank, bytes);
  }
  while (const auto each = Take<Attachment>(bytes)) host.addresses.push_back(*each);
  if (host.addresses.size() != host.notice.addresses) {
    return Error(hcclInvalidUsage, "the ranks run different builds of hccl");
  }
  return host;
}

// Every rank reads the same notices, and so comes to the same address.
StatusOr<PmixMeeting> Choose(const Library& library, const Process& self, int ranks) {
  HCCL_ASSIGN_OR_RETURN(const Host first, ReadNotice(library, {self.job, 0}));
  const Address* address = &first.addresses[0].address;
  for (uint32_t rank = ranks - 1; rank > 0; --rank) {
    HCCL_ASSIGN_OR_RETURN(const Host other, ReadNotice(library, {self.job, rank}));
    if (other.notice.host == first.notice.host) continue;
    address = AddressToCall(first.addresses, other.addresses);
    if (address != nullptr) break;
    std::string tried;
    for (const Attachment& each : first.addresses) tried += " " + each.address.Host();
    return Error(hcclInvalidUsage,
                 "rank %d can call none of rank 0's addresses:%s; check HCCL_SOCKET_IFNAME", rank,
                 tried);
  }
  return PmixMeeting{address->WithPort(first.notice.port),
                     {first.notice.secret.begin(), first.notice.secret.end()}};
}

// mpirun fails a process that never finalizes. It cannot be done sooner, because Open MPI does not
// start on a library that has been shut down once.
void FinalizeAtExit(const Library& library) {
  struct Session {
    int (*finalize)(const Info*, size_t) = nullptr;  // A forked child has none.
  };
  PerProcess<Session>().finalize = library.finalize;
  std::atexit([] {
    if (auto* finalize = std::exchange(PerProcess<Session>().finalize, nullptr))
      finalize(nullptr, 0);
  });
}

StatusOr<PmixMeeting> Meet(const Settings& settings, int ranks) {
  // Its plug-ins look for its symbols in the global scope.
  HCCL_ASSIGN_OR_RETURN(const Library library, Load(RTLD_GLOBAL));
  Process self;
  HCCL_RETURN_IF_ERROR(library.Check("PMIx_Init", library.init(&self, nullptr, 0)));
  FinalizeAtExit(library);
  // A rank with a fault of its own takes part all the same, so that nobody waits for it.
  const StatusOr<std::string> notice = WriteNotice(settings, self.rank == 0);
  Status status = Publish(
      library, self, notice.value_or(BytesOf(Notice{}) + std::string(notice.status().message())),
      settings.timeout);
  StatusOr<PmixMeeting> meeting = status.ok() ? Choose(library, self, ranks) : status;
  if (!meeting.ok() && !notice.ok()) return notice.status();
  return meeting;
}

}  // namespace
}  // namespace pmix

Status CheckPmix(bool same_version) {
  if (!EnvironmentValue("PMIX_NAMESPACE") || !EnvironmentValue("PMIX_RANK")) {
    return Error(hcclSystemError, "it offers no PMIx server");
  }
  HCCL_ASSIGN_OR_RETURN(const pmix::Library library, pmix::Load(RTLD_LOCAL));
  const std::string server = EnvironmentValue("PMIX_VERSION").value_or("unknown");
  if (same_version && !absl::StrContains(library.version(), server)) {
    return Error(hcclSystemError, "its PMIx is %s, but libpmix.so.2 is %s", server,
                 library.version());
  }
  return OkStatus();
}

StatusOr<PmixMeeting> MeetThroughPmix(const Settings& settings, int ranks) {
  struct Once {
    std::once_flag flag;
    StatusOr<PmixMeeting> meeting;
  };
  Once& once = PerProcess<Once>();
  std::call_once(once.flag, [&] { once.meeting = pmix::Meet(settings, ranks); });
  return once.meeting;
}

}  // namespace hccl
