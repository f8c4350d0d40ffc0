// A file that a command writes. It appears whole or not at all, and replaces one only if told to. A
// pipe, a character device or a descriptor such as /dev/stderr is simply written to.
#pragma once

#include <string>

#include "base/status.h"

namespace hccl {

// Fails as WriteNewFile would, so that a command can fail before long work and not after it.
Status CheckNewFile(const std::string& path, bool replace);
Status WriteNewFile(const std::string& path, const std::string& text, bool replace);

}  // namespace hccl
