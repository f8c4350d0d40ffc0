// Small files that hold a secret, and that no other user can read or can have written.
#pragma once

#include <string>

namespace hccl {

// Makes a new file. If it fails, it leaves none.
bool WritePrivateFile(const std::string& path, const std::string& content);
// The first `size` bytes, or nothing if the file is missing, shorter or not private.
std::string ReadPrivateFile(const std::string& path, size_t size);

}  // namespace hccl
