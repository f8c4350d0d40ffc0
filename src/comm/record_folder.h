// A folder to which the ranks of any number of jobs write, and in which none replaces a file.
#pragma once

#include <string>

#include "base/fd.h"

namespace hccl {

class RecordFolder {
 public:
  struct File {
    std::string path;
    Fd fd;

    Status Append(absl::string_view bytes) const;
    // The same for the first bytes, without which the file is of no use and is removed.
    Status Begin(absl::string_view bytes) const;
  };

  // Makes it if need be. An error names `setting`.
  static StatusOr<RecordFolder> Open(const char* setting, const std::string& path);

  // "<stem><extension>", or if that is taken "<stem>-2<extension>" and so on.
  StatusOr<File> Create(const std::string& stem, const char* extension) const;

 private:
  std::string path_;  // Absolute, since the application may change its directory.
};

}  // namespace hccl
