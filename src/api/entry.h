// What every C entry point shares: handles, checks of plain arguments, and the way out for errors.
#pragma once

#include <exception>

#include "api/handle_table.h"
#include "comm/communicator.h"
#include "hccl/hccl.h"
#include "scheduler/stream.h"

namespace hccl {

using Communicators = HandleTable<Communicator, 0xc1>;
using Streams = HandleTable<Stream, 0x5e>;

inline uint64_t ValueOf(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }
template <typename Handle>
Handle HandleOf(uint64_t value) {
  return reinterpret_cast<Handle>(value);  // NOLINT(performance-no-int-to-ptr): never dereferenced.
}

// Why a handle cannot be used.
template <typename Table>
Status Unusable(const void* handle, const char* what) {
  const char* why = "is not a handle that hccl gave out";
  if (handle == nullptr) {
    why = "is NULL";
  } else if (Table::IsInherited(ValueOf(handle))) {
    why = "belongs to the parent of this forked process";
  } else if (Table::IsHandle(ValueOf(handle))) {
    why = "has been destroyed";
  }
  return Error(hcclInvalidArgument, "the %s %s", what, why);
}
[[gnu::cold]] Status BadHandle(hcclComm_t comm);
[[gnu::cold]] Status BadHandle(hcclStream_t stream);

inline Status Use(hcclComm_t comm, Communicators::Pin& pin) {
  pin = PerProcess<Communicators>().Use(ValueOf(comm));
  return pin ? OkStatus() : BadHandle(comm);
}

inline Status Use(hcclStream_t stream, Streams::Pin& pin) {
  pin = PerProcess<Streams>().Use(ValueOf(stream));
  return pin ? OkStatus() : BadHandle(stream);
}

inline Status NotNull(const void* pointer, const char* name) {
  return pointer != nullptr ? OkStatus() : Error(hcclInvalidArgument, "%s is NULL", name);
}

// Our own types start at 64, after NCCL's.
inline Status Convert(hcclDataType_t from, DataType& to) {
  const auto value = static_cast<unsigned>(from);
  if (value > hcclBool || (value > hcclFloat8e5m2 && value < hcclInt16)) {
    return Error(hcclInvalidArgument, "%d is not a data type", static_cast<int>(from));
  }
  to = static_cast<DataType>(value < hcclInt16 ? value : value - hcclInt16 + hcclFloat8e5m2 + 1);
  return OkStatus();
}

// Keeps the sentence for hcclGetLastError.
hcclResult_t Report(const char* function, const Status& error);
// This one allocates nothing, since most exceptions mean that memory has run out.
hcclResult_t Report(const char* function, const std::exception& exception) noexcept;

// Runs an entry point's body. No exception crosses into C.
template <typename Body>
hcclResult_t Enter(const char* function, const Body& body) noexcept {
  try {
    const Status status = body();
    return status.ok() ? hcclSuccess : Report(function, status);
  } catch (const std::exception& exception) {
    return Report(function, exception);
  }
}

}  // namespace hccl
