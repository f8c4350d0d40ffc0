// Tells the process that exported a buffer by CUDA IPC when no other has it open. cuda.h leaves it
// undefined to free the buffer before then.
//
// Ranks do not end a communicator together, and some never do, so a barrier cannot tell. Instead an
// importer keeps a Unix socket connected to the exporter from before it opens the buffer until it
// has closed it. The kernel hangs up for an importer that dies.
#pragma once

#include <vector>

#include "base/fd.h"
#include "control/address.h"

namespace hccl::cuda {

class Importers {
 public:
  StatusOr<Address> Listen();
  // From the first call on, no more can connect.
  bool AllHaveClosed();

 private:
  Fd listener_;
  std::vector<Fd> connections_;
};

// The importer's end.
StatusOr<Fd> ConnectToExporter(const Address& address);

}  // namespace hccl::cuda
