// `hccl run`: starts the ranks of one job on this host.
#include <fcntl.h>
#include <sys/random.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "base/settings.h"
#include "cli/binding.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/supervisor.h"

namespace hccl {
namespace {

namespace fs = std::filesystem;

// Shells use the same exit statuses.
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;

// A name without a slash is looked for in PATH, and then beside this program.
std::optional<fs::path> FindProgram(const std::string& name) {
  std::error_code error;
  if (name.find('/') != std::string::npos) {
    return fs::exists(name, error) || error ? std::optional<fs::path>(name) : std::nullopt;
  }
  std::vector<std::string> folders =
      absl::StrSplit(EnvironmentValue("PATH").value_or("/bin:/usr/bin"), ':');
  const fs::path self = fs::read_symlink("/proc/self/exe", error);
  if (!error) folders.push_back(self.parent_path());
  for (const std::string& folder : folders) {
    const fs::path path = fs::path(folder.empty() ? "." : folder) / name;
    if (fs::is_regular_file(path, error) && access(path.c_str(), X_OK) == 0) return path;
  }
  return std::nullopt;
}

Status Export(const char* name, const std::string& value) {
  return setenv(name, value.c_str(), /*overwrite=*/1) == 0 ? OkStatus() : SystemError(name);
}

// Without HCCL_COMM_ID, the ranks meet on a Unix socket that is named from the token.
Status ExportJob(int ranks) {
  std::string secret(16, '\0');
  if (getrandom(secret.data(), secret.size(), 0) != std::ssize(secret)) {
    return SystemError("getrandom");
  }
  unsetenv("HCCL_COMM_ID");
  HCCL_RETURN_IF_ERROR(Export("HCCL_TOKEN", absl::BytesToHexString(secret)));
  HCCL_RETURN_IF_ERROR(Export("HCCL_NRANKS", std::to_string(ranks)));
  HCCL_RETURN_IF_ERROR(Export("HCCL_LOCAL_NRANKS", std::to_string(ranks)));
  return Export("HCCL_SOCKET_IFNAME", "lo");
}

// Returns only on failure.
Status BecomeRank(int rank, const Cpus& cpus, const fs::path& program,
                  std::vector<std::string> command) {
  HCCL_RETURN_IF_ERROR(Export("HCCL_RANK", std::to_string(rank)));
  HCCL_RETURN_IF_ERROR(Export("HCCL_LOCAL_RANK", std::to_string(rank)));
  HCCL_RETURN_IF_ERROR(BindTo(cpus));
  if (rank != 0) {
    close(STDIN_FILENO);
    if (open("/dev/null", O_RDONLY) != STDIN_FILENO) return SystemError("/dev/null");
  }
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(program.c_str(), arguments.data());
  return SystemError(program.native());
}

}  // namespace

StatusOr<int> RunCommand(const RunOptions& options) {
  HCCL_ASSIGN_OR_RETURN(const int count, ParseInt("-n", options.ranks, 1, kMaxLocalRanks));
  HCCL_ASSIGN_OR_RETURN(const int spares,
                        ParseInt("--spares", options.spares, 0, kMaxLocalRanks - count));
  const int ranks = count + spares;
  HCCL_ASSIGN_OR_RETURN(
      const int tolerated,
      ParseInt("--tolerate", options.tolerate.value_or(options.spares), 0, ranks - 1));
  HCCL_ASSIGN_OR_RETURN(const auto binding,
                        ParseEnum<Binding>("--bind", options.bind, kBindingNames));
  if (options.command.empty()) {
    return Error(hcclInvalidArgument, "name a program, as in: hccl run -n 4 hccl-perf allreduce");
  }
  const std::optional<fs::path> program = FindProgram(options.command[0]);
  if (!program) {
    absl::FPrintF(stderr,
                  "hccl run: cannot find \"%s\"; give its path, or a name in PATH or beside hccl\n",
                  options.command[0]);
    return kNotFound;
  }
  HCCL_ASSIGN_OR_RETURN(std::vector<Cpus> cpus, AssignCpus(binding, count));
  cpus.resize(ranks);  // A spare cannot know whose cores it will inherit.
  HCCL_RETURN_IF_ERROR(ExportJob(ranks));
  if (spares > 0) HCCL_RETURN_IF_ERROR(Export("HCCL_SPARES", std::to_string(spares)));
  return Supervise(ranks, spares, tolerated, [&](int rank) {
    const Status failure = BecomeRank(rank, cpus[rank], *program, options.command);
    absl::FPrintF(stderr, "hccl run: cannot start rank %d: %s\n", rank, failure.message());
    return kCannotExecute;
  });
}

}  // namespace hccl
