// The key-value store of a launcher's PMIx server. The client library is loaded at run time.
#pragma once

#include "control/key_value_store.h"

namespace hccl {

// The process's one connection to the server. With `same_version`, the library must be the server's
// own.
StatusOr<KeyValueStore*> ConnectToPmix(bool same_version);

}  // namespace hccl
