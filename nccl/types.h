// The types of NCCL's binary interface, as far as this layer looks into them. tests/nccl compares
// them with NCCL's header.
#pragma once

#include <climits>
#include <cstddef>

using ncclComm_t = struct ncclComm*;
using ncclWindow_t = struct ncclWindow_vidmem*;
using cudaStream_t = struct CUstream_st*;
using ncclSimInfo_t = struct ncclSimInfo;
using ncclDevComm_t = struct ncclDevComm;
using ncclDevCommRequirements_t = struct ncclDevCommRequirements;
using ncclDevResourceRequirements_t = struct ncclDevResourceRequirements;
using ncclGinBarrierHandle_t = struct ncclGinBarrierHandle;
using ncclLsaBarrierHandle_t = struct ncclLsaBarrierHandle;
using ncclLLA2AHandle_t = struct ncclLLA2AHandle;

// These enums have the same values as hccl's.
using ncclDataType_t = int;
using ncclRedOp_t = int;
using ncclScalarResidence_t = int;

enum ncclResult_t : int {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
};

struct ncclUniqueId {
  char internal[128];
};

struct ncclTeam_t {
  int nRanks;
  int rank;
  int stride;
};

// Each version of NCCL appends fields, so a caller's may be shorter or longer than this.
struct ncclConfig_t {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  char tuning[28];  // For NCCL's kernels and networks.
  const char* commName;
};

inline constexpr int kNcclVersion = 22809;
inline constexpr unsigned kNcclConfigMagic = 0xcafebeef;
inline constexpr int kNcclUndefined = INT_MIN;
