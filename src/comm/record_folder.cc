#include "comm/record_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "base/write.h"

namespace hccl {

Status RecordFolder::File::Append(absl::string_view bytes) const {
  const int error_number = WriteAll(fd.get(), bytes);
  return error_number == 0 ? OkStatus() : SystemError("cannot write " + path, error_number);
}

Status RecordFolder::File::Begin(absl::string_view bytes) const {
  Status status = Append(bytes);
  if (!status.ok()) unlink(path.c_str());
  return status;
}

StatusOr<RecordFolder> RecordFolder::Open(const char* setting, const std::string& path) {
  std::error_code error;
  RecordFolder folder;
  folder.path_ = std::filesystem::absolute(path, error);
  if (!error) std::filesystem::create_directories(folder.path_, error);
  if (!error && access(folder.path_.c_str(), W_OK | X_OK) == 0) return folder;
  const int number = error ? error.value() : errno;
  return SystemError(FormatText("%s: cannot write to the folder \"%s\"", setting, path), number);
}

StatusOr<RecordFolder::File> RecordFolder::Create(const std::string& stem,
                                                  const char* extension) const {
  for (int attempt = 1;; ++attempt) {
    const std::string suffix = attempt > 1 ? FormatText("-%d", attempt) : "";
    const std::string path = std::filesystem::path(path_) / (stem + suffix + extension);
    bool taken = false;
    StatusOr<Fd> fd = Fd::Open("cannot write " + path, [&] {
      const int opened = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
      taken = opened < 0 && errno == EEXIST;
      return opened;
    });
    if (fd.ok()) return File{path, *std::move(fd)};
    if (!taken) return fd.status();
  }
}

}  // namespace hccl
