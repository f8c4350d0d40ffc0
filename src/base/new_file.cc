#include "base/new_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace hccl {
namespace {

namespace fs = std::filesystem;

bool IsPipeOrDevice(const std::string& path) {
  std::error_code ignored;
  return fs::is_fifo(path, ignored) || fs::is_character_file(path, ignored);
}

// Such a name stands for what the shell has opened, which may be a log that has other lines.
std::optional<int> DescriptorNamed(absl::string_view path) {
  if (path == "/dev/stdout") return STDOUT_FILENO;
  if (path == "/dev/stderr") return STDERR_FILENO;
  int descriptor = -1;
  const bool is_number =
      (absl::ConsumePrefix(&path, "/dev/fd/") || absl::ConsumePrefix(&path, "/proc/self/fd/")) &&
      absl::SimpleAtoi(path, &descriptor);
  return is_number ? std::optional(descriptor) : std::nullopt;
}

// On failure, errno says why.
bool WriteAndClose(std::FILE* file, const std::string& text) {
  if (file == nullptr) return false;
  const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size();
  return std::fclose(file) == 0 && written;
}

// Links are followed, so that they stay links.
StatusOr<fs::path> TargetOf(const std::string& path) {
  std::error_code error;
  fs::path target = fs::weakly_canonical(path, error);
  if (error) return SystemError("cannot write " + path, error.value());
  return target;
}

// Writes a hidden file in the folder of `target`, with the permissions that `target` has.
StatusOr<fs::path> WriteDraft(const std::string& path, const fs::path& target,
                              const std::string& text) {
  fs::path draft;
  std::FILE* file = nullptr;
  // A process on another host or in another container may have the same id.
  for (int tries = 0; file == nullptr; ++tries) {
    draft = target.parent_path() / FormatText(".hccl-%d-%d", getpid(), tries);
    file = std::fopen(draft.c_str(), "wxe");
    if (file == nullptr && errno != EEXIST) return SystemError("cannot write " + path);
  }
  std::error_code ignored;
  if (const fs::file_status old = fs::status(target, ignored); fs::exists(old)) {
    fs::permissions(draft, old.permissions(), ignored);
  }
  if (WriteAndClose(file, text)) return draft;
  Status failure = SystemError("cannot write " + path);
  fs::remove(draft, ignored);
  return failure;
}

bool RenameUnlessTaken(const fs::path& from, const fs::path& to) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return true;
  // Some network file systems lack that flag.
  if (errno != EINVAL && errno != ENOSYS) return false;
  if (access(to.c_str(), F_OK) != 0) return std::rename(from.c_str(), to.c_str()) == 0;
  errno = EEXIST;
  return false;
}

}  // namespace

Status CheckNewFile(const std::string& path, bool replace) {
  if (const std::optional<int> descriptor = DescriptorNamed(path)) {
    const int flags = fcntl(*descriptor, F_GETFL);
    if (flags >= 0 && (flags & O_ACCMODE) != O_RDONLY) return OkStatus();
    return Error(hcclInvalidArgument, "%s is not open for writing", path);
  }
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::exists(status) && access(path.c_str(), W_OK) != 0) {
    return SystemError("cannot write " + path);
  }
  if (IsPipeOrDevice(path)) return OkStatus();
  if (path.empty() || path.ends_with('/') || (fs::exists(status) && !fs::is_regular_file(status))) {
    return Error(hcclInvalidArgument, "\"%s\" is not the name of a regular file", path);
  }
  if (!fs::exists(status) && fs::is_symlink(path, ignored)) {
    return Error(hcclInvalidArgument, "%s is a link to a file that does not exist", path);
  }
  if (!replace && fs::exists(status)) {
    return Error(hcclInvalidArgument, "%s exists; --force replaces it", path);
  }
  HCCL_ASSIGN_OR_RETURN(const fs::path target, TargetOf(path));
  HCCL_ASSIGN_OR_RETURN(const fs::path draft, WriteDraft(path, target, ""));
  fs::remove(draft, ignored);
  return OkStatus();
}

Status WriteNewFile(const std::string& path, const std::string& text, bool replace) {
  HCCL_RETURN_IF_ERROR(CheckNewFile(path, /*replace=*/true));
  if (const std::optional<int> descriptor = DescriptorNamed(path);
      descriptor || IsPipeOrDevice(path)) {
    std::fflush(stdout);  // It may lead to the same place.
    std::FILE* file = descriptor ? fdopen(fcntl(*descriptor, F_DUPFD_CLOEXEC, 0), "w")
                                 : std::fopen(path.c_str(), "we");
    return WriteAndClose(file, text) ? OkStatus() : SystemError("cannot write " + path);
  }
  HCCL_ASSIGN_OR_RETURN(const fs::path target, TargetOf(path));
  HCCL_ASSIGN_OR_RETURN(const fs::path draft, WriteDraft(path, target, text));
  if (replace ? std::rename(draft.c_str(), target.c_str()) == 0
              : RenameUnlessTaken(draft, target)) {
    return OkStatus();
  }
  // The file may have appeared during long work, which must not be lost either.
  const int error_number = errno;
  return Error(hcclSystemError, "%s; the output is in %s",
               SystemError("cannot write " + path, error_number).message(), draft.string());
}

}  // namespace hccl
