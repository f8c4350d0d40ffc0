// Lists a folder without the allocation that opendir makes, for code that destructors call.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

#include "absl/functional/function_ref.h"

namespace hccl::ofi {

// `visit` gets the folder's descriptor too. A folder that cannot be read counts as empty.
inline void ForEachEntry(const char* path,
                         absl::FunctionRef<void(int folder, const char* name)> visit) {
  const int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  alignas(dirent64) std::array<char, 4096> entries;
  for (int64_t size;
       (size = syscall(SYS_getdents64, folder, entries.data(), entries.size())) > 0;) {
    for (int64_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      visit(folder, entry->d_name);
      at += entry->d_reclen;
    }
  }
  close(folder);
}

}  // namespace hccl::ofi
