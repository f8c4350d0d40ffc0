#include "control/process_ancestry.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"

namespace hccl {
namespace {

pid_t ParentOfProcess(pid_t process) {
  std::ifstream status(absl::StrCat("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return static_cast<pid_t>(std::strtol(&line[5], nullptr, 10));
  }
  return 0;
}

bool BeganWith(pid_t process, std::set<std::string> entries) {
  std::ifstream environment(absl::StrCat("/proc/", process, "/environ"));
  for (std::string entry; !entries.empty() && std::getline(environment, entry, '\0');) {
    entries.erase(entry);
  }
  return entries.empty();
}

}  // namespace

VariablesOrigin OriginOf(const std::vector<const char*>& variables) {
  std::set<std::string> entries;
  for (const char* name : variables) {
    if (const char* value = std::getenv(name)) entries.insert(absl::StrCat(name, "=", value));
  }
  VariablesOrigin origin = {.process = getppid()};
  while (origin.process != 0 && !entries.empty() && BeganWith(origin.process, entries)) {
    origin = {origin.wrappers + 1, ParentOfProcess(origin.process)};
  }
  return origin;
}

}  // namespace hccl
