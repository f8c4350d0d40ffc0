#include "control/launcher_variables.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/parse.h"
#include "base/settings.h"

namespace hccl {
namespace {

// If the process's ancestry does not show which launcher is the innermost, the first in this list
// is used.
std::vector<Launcher> KnownLaunchers() {
  using Kind = Launcher::Kind;
  return {
      {Kind::kHccl, "hccl run", {"HCCL_RANK"}, {}, {"HCCL_NRANKS"}, {}, {"HCCL_LOCAL_NRANKS"}, {}},
      // MASTER_ADDR may differ between hosts, and so may TORCHELASTIC_RESTART_COUNT.
      {Kind::kTorch,
       "torchrun",
       {"RANK", "JOB_COMPLETION_INDEX"},
       {"WORLD_SIZE"},
       {"WORLD_SIZE"},
       {"LOCAL_RANK"},
       {"LOCAL_WORLD_SIZE"},
       {"MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
      {Kind::kOpenMpi,
       "Open MPI",
       {"OMPI_COMM_WORLD_RANK"},
       {},
       {"OMPI_COMM_WORLD_SIZE"},
       {"OMPI_COMM_WORLD_LOCAL_RANK"},
       {"OMPI_COMM_WORLD_LOCAL_SIZE"},
       {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"}},
      // Hydra, of MPICH and Intel MPI. With -pmi-port, any PMI_SIZE is another launcher's.
      {Kind::kPmi,
       "mpiexec",
       {"PMI_ID"},
       {"PMI_PORT"},
       {},
       {"MPI_LOCALRANKID"},
       {"MPI_LOCALNRANKS"},
       {}},
      {Kind::kPmi,
       "mpiexec",
       {"PMI_RANK"},
       {"MPI_LOCALNRANKS"},
       {"PMI_SIZE"},
       {"MPI_LOCALRANKID"},
       {"MPI_LOCALNRANKS"},
       {}},
      // A batch script has SLURM_PROCID too, but is not a step. Each component of a heterogeneous
      // step has a SLURM_SRUN_COMM_PORT of its own.
      {Kind::kSrun,
       "srun",
       {"SLURM_PROCID"},
       {"SLURM_STEP_ID", "SLURM_STEPID"},
       {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
       {"SLURM_LOCALID"},
       {},
       {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_RESTART_COUNT"}},
      // Such as gforker, Flux and Cray's PALS. srun sets these too, and PMIx's.
      {Kind::kPmi,
       "the PMI launcher",
       {"PMI_RANK", "PALS_RANKID"},
       {},
       {"PMI_SIZE"},
       {"PMI_LOCAL_RANK", "PALS_LOCAL_RANKID"},
       {"PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"},
       {"PALS_APID", "PMI_SHARED_SECRET"}},
      {Kind::kPmix, "the PMIx launcher", {"PMIX_RANK"}, {}, {}, {}, {}, {"PMIX_NAMESPACE"}},
  };
}

// Null if none is set.
const char* FirstThatIsSet(const Launcher::Names& names) {
  const auto found = std::ranges::find_if(
      names, [](const char* name) { return EnvironmentValue(name).has_value(); });
  return found != names.end() ? *found : nullptr;
}

StatusOr<int> ReadNumber(const Launcher::Names& names, int min, int max) {
  const char* name = FirstThatIsSet(names);
  if (name == nullptr) return Error(hcclInvalidArgument, "%s is not set", names[0]);
  const StatusOr<int64_t> value = ParseInteger(*EnvironmentValue(name), min, max);
  if (!value.ok()) return WithContext(value.status(), name);
  return static_cast<int>(*value);
}

constexpr int kAnyCount = std::numeric_limits<int>::max();

bool IsSetByTorchrun() { return EnvironmentValue("TORCHELASTIC_RUN_ID").has_value(); }

bool IsPresent(const Launcher& launcher) {
  if (FirstThatIsSet(launcher.rank) == nullptr) return false;
  if (launcher.kind == Launcher::Kind::kPmix) {
    // Open MPI sets these in a process that calls MPI_Init under no launcher.
    return EnvironmentValue("OMPI_MCA_ess") != "singleton" &&
           !EnvironmentValue("PMIX_NAMESPACE").value_or("").starts_with("singleton");
  }
  if (launcher.also_set.empty()) return true;
  const char* also = FirstThatIsSet(launcher.also_set);
  if (also == nullptr || launcher.kind != Launcher::Kind::kSrun) return also != nullptr;
  // The highest numbers are for steps that are no job, such as salloc's interactive shell.
  constexpr int64_t kFirstSpecialStep = 0xfffffff0;
  return !ParseInteger(*EnvironmentValue(also), kFirstSpecialStep, UINT32_MAX).ok();
}

// A variable that only a process of a larger job should have, or null.
const char* SignOfAJob() {
  for (const char* rank : {"RANK", "JOB_COMPLETION_INDEX", "MV2_COMM_WORLD_RANK", "ALPS_APP_PE",
                           "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK", "MP_CHILD", "HOROVOD_RANK"}) {
    if (ReadNumber({rank}, 0, kAnyCount).ok()) return rank;
  }
  if (ReadNumber({"SLURM_PROCID"}, 1, kAnyCount).ok()) return "SLURM_PROCID";
  for (const char* size : {"HCCL_NRANKS", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (ReadNumber({size}, 2, kAnyCount).ok()) return size;
  }
  return FirstThatIsSet({"PMI_ID", "PMI_FD", "PMI_PORT"});
}

// RANK seems to begin together with another launcher's variables in two cases: a wrapper set it and
// then called exec, or that launcher inherited it and passed it on, as srun does to every task.
// All ranks must choose alike, and a wrong guess must not merge several jobs into one.
StatusOr<std::optional<Launcher>> ChooseBetween(const Launcher& torch, const Launcher& other) {
  const int world_size = torch.Ranks().value_or(0);
  const int ranks = other.Ranks().value_or(0);
  if (world_size > ranks || (world_size == ranks && IsSetByTorchrun())) return torch;
  HCCL_ASSIGN_OR_RETURN(const int other_rank, other.Rank(ranks));
  // An inherited RANK is 0, since launchers are started on a job's first host.
  const int rank = torch.Rank(world_size).value_or(0);
  if (rank == 0 || (rank == other_rank && world_size == ranks)) return other;
  return Error(hcclInvalidUsage,
               "%s and WORLD_SIZE make this rank %d of %d, but %s makes it rank %d of %d; unset "
               "them, or set HCCL_RANK and HCCL_NRANKS",
               torch.RankVariable(), rank, world_size, other.name, other_rank, ranks);
}

}  // namespace

StatusOr<int> Launcher::Ranks() const { return ReadNumber(ranks, 1, kAnyCount); }
StatusOr<int> Launcher::Rank(int job_ranks) const { return ReadNumber(rank, 0, job_ranks - 1); }
const char* Launcher::RankVariable() const { return FirstThatIsSet(rank); }
bool Launcher::GivesRanks() const { return FirstThatIsSet(ranks) != nullptr; }

bool Launcher::OnOneHost(int job_ranks) const {
  if (job_ranks == 1) return true;
  if (kind == Kind::kSrun) return EnvironmentValue("SLURM_STEP_NUM_NODES") == "1";
  return FirstThatIsSet(local_ranks) != nullptr &&
         ReadNumber(local_ranks, job_ranks, job_ranks).ok();
}

int Launcher::RanksOnThisHost() const {
  if (kind == Kind::kSrun) {
    // It lists the ranks on this host, with commas between them.
    const std::optional<std::string> here = EnvironmentValue("SLURM_GTIDS");
    return here ? static_cast<int>(std::ranges::count(*here, ',')) + 1 : 0;
  }
  return local_ranks.empty() ? 0 : ReadNumber(local_ranks, 1, kAnyCount).value_or(0);
}

std::string Launcher::JobName() const {
  std::string values;
  for (const char* variable : identity) {
    if (const auto value = EnvironmentValue(variable)) absl::StrAppend(&values, " ", *value);
  }
  return values;
}

VariablesOrigin Launcher::Origin() const {
  Names all;
  for (const Names* names : {&rank, &also_set, &ranks, &identity}) {
    all.insert(all.end(), names->begin(), names->end());
  }
  return OriginOf(all);
}

StatusOr<std::optional<Launcher>> FindLauncher() {
  std::vector<Launcher> found = KnownLaunchers();
  std::erase_if(found, [](const Launcher& each) { return !IsPresent(each); });
  if (found.empty()) {
    const char* sign = SignOfAJob();
    if (sign == nullptr) return std::nullopt;
    return Error(hcclInvalidUsage,
                 "%s=%s shows that this process is part of a job, but no launcher's variables give "
                 "both its rank and the number of ranks; %s",
                 sign, *EnvironmentValue(sign), kHowToDescribeAJob);
  }
  if (found.size() == 1) return found[0];

  // Images and scripts leave RANK=0 and WORLD_SIZE=1 behind, and programs set them as defaults.
  std::erase_if(found, [](const Launcher& each) {
    return each.kind == Launcher::Kind::kTorch && each.Ranks().value_or(0) == 1 &&
           !IsSetByTorchrun();
  });
  std::vector<Launcher> innermost;
  int fewest_wrappers = kAnyCount;
  for (const Launcher& each : found) {
    const int wrappers = each.Origin().wrappers;
    if (wrappers < fewest_wrappers) innermost.clear();
    fewest_wrappers = std::min(fewest_wrappers, wrappers);
    if (wrappers == fewest_wrappers) innermost.push_back(each);
  }
  if (innermost.size() > 1 && innermost[0].kind == Launcher::Kind::kTorch) {
    return ChooseBetween(innermost[0], innermost[1]);
  }
  return innermost[0];
}

StatusOr<int> LocalRankInJob() {
  if (EnvironmentValue("HCCL_LOCAL_RANK")) return ReadNumber({"HCCL_LOCAL_RANK"}, 0, kAnyCount);
  // A wrapper may set a rank and leave the local rank to the launcher around it, so the others'
  // variables count after the innermost one's.
  std::vector<Launcher> launchers = KnownLaunchers();
  if (const std::optional<Launcher> innermost = FindLauncher().value_or(std::nullopt)) {
    launchers.insert(launchers.begin(), *innermost);
  }
  for (const Launcher& each : launchers) {
    if (FirstThatIsSet(each.local_rank) == nullptr) continue;
    if (StatusOr<int> place = ReadNumber(each.local_rank, 0, kAnyCount); place.ok()) return place;
  }
  return -1;
}

}  // namespace hccl
