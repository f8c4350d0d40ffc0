#include "control/launcher.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "base/process.h"
#include "control/interfaces.h"
#include "control/job_hosts.h"
#include "control/launcher_variables.h"
#include "control/munge.h"
#include "control/pmi.h"
#include "control/pmix.h"
#include "control/rendezvous_address.h"

namespace hccl {
namespace {

uint64_t Hash(absl::string_view purpose, absl::string_view text) {
  return std::hash<std::string>()(absl::StrCat(purpose, " ", text));
}

// Containers that share the host's network share its Unix sockets, and yet repeat its process ids.
std::string NameOfProcess(pid_t process) {
  struct stat pid_namespace {};
  stat("/proc/self/ns/pid", &pid_namespace);
  return FormatText("%x-%d", static_cast<uint32_t>(pid_namespace.st_ino), process);
}

// The size of a job whose launcher tells it only through its store.
struct SizeFromStore {
  std::atomic<int> ranks{0};
};

// Works out where one launcher's ranks meet. Every rank must come to the same choice by itself.
class JobFinder {
 public:
  using Kind = Launcher::Kind;

  JobFinder(const Launcher& launcher, const Settings& settings, uint32_t round)
      : launcher_(launcher),
        settings_(settings),
        round_(round),
        identity_(settings.token + launcher.JobName()) {}

  StatusOr<LaunchedJob> Find() {
    HCCL_ASSIGN_OR_RETURN(job_.ranks, CountRanks());
    HCCL_ASSIGN_OR_RETURN(job_.rank, launcher_.Rank(job_.ranks));
    job_.opens = job_.rank == 0;
    HCCL_ASSIGN_OR_RETURN(job_.rendezvous_id.address, FindPlace());
    job_.rendezvous_id.opens_late = true;
    for (size_t i = 0; i < job_.rendezvous_id.token.size(); ++i) {
      job_.rendezvous_id.token[i] = Hash(absl::StrCat("token ", round_, " ", i), identity_);
    }
    // A Unix socket serves only its own user anyway. The ranks of other launchers may not all know
    // that they are in a Slurm job, so they leave it to the rendezvous.
    const bool guessable =
        settings_.token.empty() && !used_store_ && job_.rendezvous_id.address.family() != AF_UNIX;
    job_.rendezvous_id.sealed =
        guessable &&
        (launcher_.kind == Kind::kSrun ||
         (job_.opens && launcher_.kind != Kind::kHccl && EnvironmentValue("SLURM_JOB_ID")));
    return job_;
  }

 private:
  bool HasPmiPort() const { return absl::string_view(launcher_.RankVariable()) == "PMI_ID"; }

  StatusOr<KeyValueStore*> ConnectToStore() const {
    // A launcher may set PMI's variables, and yet serve only PMIx.
    if (launcher_.kind == Kind::kPmi &&
        (HasPmiPort() || EnvironmentValue("PMI_FD") || !EnvironmentValue("PMIX_RANK"))) {
      return ConnectToPmi(HasPmiPort(), settings_.timeout);
    }
    // Open MPI 4 may have a PMIx of its own built in. A second client in one process is best
    // avoided.
    return ConnectToPmix(/*same_version=*/!AddressesOfMpirun(settings_.socket_family).empty());
  }

  StatusOr<int> CountRanks() const {
    if (launcher_.GivesRanks() || (launcher_.kind != Kind::kPmi && launcher_.kind != Kind::kPmix)) {
      return launcher_.Ranks();
    }
    const StatusOr<KeyValueStore*> store = ConnectToStore();
    if (!store.ok()) {
      return Error(hcclInvalidUsage,
                   "%s is set, but the launcher does not say how many ranks there are (%s); %s",
                   launcher_.RankVariable(), store.status().message(), kHowToDescribeAJob);
    }
    return PerProcess<SizeFromStore>().ranks = (*store)->ranks();
  }

  StatusOr<Address> FindPlace() {
    if (!settings_.comm_id.empty()) {
      return Locate(SplitHostAndPort(settings_.comm_id), "HCCL_COMM_ID");
    }
    if (launcher_.OnOneHost(job_.ranks) && NameJobOnThisHost()) return UnixPlace();

    // The store comes before MASTER_ADDR, which may be stale or missing on some hosts.
    Status no_store;
    if (PrefersStore()) {
      const StatusOr<KeyValueStore*> store = ConnectToStore();
      if (store.ok()) return PlaceFromStore(**store);
      no_store = store.status();
    }
    const std::optional<std::string> master = EnvironmentValue("MASTER_ADDR");
    const std::optional<std::string> nodes = EnvironmentValue("SLURM_STEP_NODELIST");
    if (launcher_.kind == Kind::kSrun && nodes) return PlaceInStep(FirstSlurmHost(*nodes), master);
    if (master) return PlaceAtMaster(*master);
    const std::vector<Address> mpirun = AddressesOfMpirun(settings_.socket_family);
    if (launcher_.kind == Kind::kOpenMpi && !mpirun.empty() &&
        (job_.rank != 0 || RunsBesideMpirun())) {
      return PlaceBesideMpirun(mpirun);
    }
    return Error(hcclInvalidUsage,
                 "%s does not say where rank 0 runs%s; set HCCL_COMM_ID to host:port on rank 0's "
                 "host, or use hcclCommInitFromMpi",
                 launcher_.name, no_store.ok() ? "" : absl::StrCat(" (", no_store.message(), ")"));
  }

  // srun's own variables leave the store to MPI. In a container, though, where MUNGE is out of
  // reach, PMIx may be the only way to share a secret.
  bool PrefersStore() const {
    if (launcher_.kind == Kind::kSrun) {
      return settings_.token.empty() && EnvironmentValue("PMIX_RANK") && !EncodeWithMunge("").ok();
    }
    return launcher_.kind != Kind::kHccl && launcher_.kind != Kind::kTorch;
  }

  // Completes the identity so that no other job on this host has it. False if that cannot be done.
  bool NameJobOnThisHost() {
    if (launcher_.kind == Kind::kTorch) {
      for (const char* name : {"MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"}) {
        if (const auto value = EnvironmentValue(name)) absl::StrAppend(&identity_, " ", *value);
      }
    }
    if (job_.ranks == 1) {
      absl::StrAppend(&identity_, " alone in ", NameOfProcess(getpid()));
    } else if (HasPmiPort()) {
      absl::StrAppend(&identity_, " served at ", EnvironmentValue("PMI_PORT").value_or(""));
    } else if (launcher_.kind == Kind::kPmi && launcher_.JobName().empty()) {
      // The ancestry comes second, since it ends at any wrapper whose environment is unreadable or
      // overwritten, such as a setuid one or one that sets its process title.
      const pid_t launcher = ProcessBehindPmiFd().value_or(launcher_.Origin().process);
      if (launcher == 0) return false;
      absl::StrAppend(&identity_, " started by ", NameOfProcess(launcher));
    } else if (identity_.empty()) {
      const pid_t launcher = launcher_.Origin().process;
      absl::StrAppend(&identity_, " started by ", launcher != 0 ? NameOfProcess(launcher) : "");
    }
    return true;
  }

  // The name is public, so it shows only a little of the identity's hash.
  Address UnixPlace() const {
    return Address::Unix(FormatText("hccl-%012x-%d", Hash("name", identity_) >> 16, round_));
  }

  StatusOr<Address> PlaceFromStore(KeyValueStore& store) {
    HCCL_ASSIGN_OR_RETURN(const StoreRendezvous rendezvous_id,
                          RendezvousThroughStore(store, settings_));
    identity_.append(rendezvous_id.secret.begin(), rendezvous_id.secret.end());
    used_store_ = true;
    return rendezvous_id.address.value_or(UnixPlace());
  }

  StatusOr<Address> Locate(const StatusOr<HostAndPort>& place, const char* source) const {
    StatusOr<Address> address =
        place.ok() ? ResolveRendezvousAddress(*place, job_.opens, settings_) : place.status();
    if (!address.ok()) return WithContext(address.status(), source);
    return address;
  }

  // By default it is below the ports that Linux hands out by itself.
  uint16_t PortOfJob() const {
    const bool any = settings_.first_port == 0;
    const uint64_t count = any ? 10000 : settings_.last_port - settings_.first_port + 1;
    return (any ? 20000 : settings_.first_port) + Hash("port", identity_) % count;
  }

  // PyTorch's store has MASTER_PORT itself.
  StatusOr<uint16_t> PortAfterMaster() {
    const std::optional<std::string> text = EnvironmentValue("MASTER_PORT");
    if (!text) {
      if (launcher_.kind == Kind::kTorch)
        identity_ += EnvironmentValue("SLURM_JOB_ID").value_or("");
      if (!identity_.empty()) return PortOfJob();
      return Error(hcclInvalidArgument, "MASTER_ADDR is set, but MASTER_PORT is not");
    }
    const StatusOr<int64_t> store = ParseInteger(*text, 1, UINT16_MAX);
    if (!store.ok()) return WithContext(store.status(), "MASTER_PORT");
    const int64_t last = settings_.first_port == 0 ? UINT16_MAX : settings_.last_port;
    const bool allowed = *store + 1 >= settings_.first_port && *store < last;
    return allowed ? static_cast<uint16_t>(*store + 1) : PortOfJob();
  }

  StatusOr<Address> PlaceAtMaster(const std::string& master) {
    HCCL_ASSIGN_OR_RETURN(const uint16_t port, PortAfterMaster());
    // Kubeflow may tell the master's pod "localhost", and the others its name.
    if (IsLoopbackName(master) && EnvironmentValue("KUBERNETES_SERVICE_HOST")) {
      return RendezvousAddressOnThisHost(port, settings_);
    }
    return Locate(SplitHostAndPort(absl::StrCat(master, ":", port)), "MASTER_ADDR");
  }

  // The step's first host need not have rank 0, so its first task opens the rendezvous. Batch
  // scripts set MASTER_ADDR to the allocation's first host, which may have no task of this step.
  // Any other name is followed, since it may choose a network.
  StatusOr<Address> PlaceInStep(const std::string& first,
                                const std::optional<std::string>& master) {
    if (master && *master != first && !IsLoopbackName(*master) &&
        *master != FirstSlurmHost(EnvironmentValue("SLURM_JOB_NODELIST").value_or(""))) {
      return PlaceAtMaster(*master);
    }
    const std::optional<std::string> node = EnvironmentValue("SLURMD_NODENAME");
    const std::optional<std::string> local_rank = EnvironmentValue("SLURM_LOCALID");
    if (node && local_rank) job_.opens = node == first && local_rank == "0";
    HCCL_ASSIGN_OR_RETURN(const uint16_t port, master ? PortAfterMaster() : PortOfJob());
    return Locate(HostAndPort{first, port}, "SLURM_STEP_NODELIST");
  }

  // Without PMIx, the only host that all ranks know is mpirun's.
  StatusOr<Address> PlaceBesideMpirun(const std::vector<Address>& addresses) const {
    if (RunsBesideMpirun()) return RendezvousAddressOnThisHost(PortOfJob(), settings_);
    HCCL_ASSIGN_OR_RETURN(const std::vector<LocalInterface> interfaces,
                          AllowedInterfaces("", settings_.socket_family));
    const std::vector<AddressInSubnet> own(interfaces.begin(), interfaces.end());
    std::vector<AddressInSubnet> theirs;
    theirs.reserve(addresses.size());
    for (const Address& each : addresses) theirs.push_back({each});
    const Address* chosen = AddressToCall(theirs, own);
    return (chosen != nullptr ? *chosen : addresses[0]).WithPort(PortOfJob());
  }

  const Launcher& launcher_;
  const Settings& settings_;
  const uint32_t round_;
  std::string identity_;  // What the token, and by default the port, are made from.
  bool used_store_ = false;
  LaunchedJob job_;
};

}  // namespace

std::pair<int, int> PlaceInJob() {
  const std::optional<Launcher> launcher = FindLauncher().value_or(std::nullopt);
  if (!launcher) return {0, 0};
  const int ranks = launcher->GivesRanks() ? launcher->Ranks().value_or(0)
                                           : PerProcess<SizeFromStore>().ranks.load();
  const StatusOr<int> rank = launcher->Rank(ranks);
  return rank.ok() ? std::pair(*rank, ranks) : std::pair(0, 0);
}

int JobRanksOnThisHost() {
  const std::optional<Launcher> launcher = FindLauncher().value_or(std::nullopt);
  return launcher ? launcher->RanksOnThisHost() : 0;
}

StatusOr<LaunchedJob> JobFromEnvironment(const Settings& settings, uint32_t round) {
  HCCL_ASSIGN_OR_RETURN(const std::optional<Launcher> launcher, FindLauncher());
  if (launcher) return JobFinder(*launcher, settings, round).Find();
  const std::string name = FormatText("hccl-alone-%s-%d", NameOfProcess(getpid()), round);
  return LaunchedJob{
      .opens = true,
      .rendezvous_id = {
          .address = Address::Unix(name), .token = {Hash("token", name)}, .opens_late = true}};
}

}  // namespace hccl
