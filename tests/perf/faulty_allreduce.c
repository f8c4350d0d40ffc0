/* Preloaded into hccl-perf, to show that its check can fail. FAULT says what goes wrong. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hccl/hccl.h"

hcclResult_t hcclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                           hcclStream_t stream) {
  static int calls = 0;
  const char* fault = getenv("FAULT");
  __typeof__(&hcclAllReduce) real = dlsym(RTLD_NEXT, "hcclAllReduce");
  int rank = 0;
  hcclCommUserRank(comm, &rank);

  /* hccl-perf's own statistics. */
  if (datatype == hcclFloat64) return real(sendbuff, recvbuff, count, datatype, op, comm, stream);
  if (strcmp(fault, "misaligned") == 0 && (size_t)recvbuff % 64 != 3 * sizeof(float)) abort();
  if (strcmp(fault, "stale") == 0 && ++calls > 1) return hcclSuccess;
  if (strcmp(fault, "absent") == 0 && rank == 1) {
    char unsent;
    return hcclRecv(&unsent, 1, hcclChar, 0, comm, stream);
  }
  const hcclResult_t result = real(sendbuff, recvbuff, count, datatype, op, comm, stream);
  if (strcmp(fault, "bit") == 0 && rank == 1) ((char*)recvbuff)[(count - 1) * sizeof(float)] ^= 1;
  if (strcmp(fault, "slow") == 0 && rank == 1 && ++calls == 2) sleep(1);
  if (strcmp(fault, "late") == 0 && rank == 1 && ++calls == 50) ((char*)recvbuff)[0] ^= 1;
  return result;
}

hcclResult_t hcclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config) {
  static int calls = 0;
  const char* fault = getenv("FAULT");
  __typeof__(&hcclAllReduceConfig) real = dlsym(RTLD_NEXT, "hcclAllReduceConfig");
  int rank = 0;
  hcclCommUserRank(comm, &rank);

  hcclCollConfig_t used = *config;
  if (strcmp(fault, "coarse") == 0) used.wire = hcclWireMxfp8;
  if (strcmp(fault, "stale") == 0 && ++calls > 1) return hcclSuccess;
  const hcclResult_t result = real(sendbuff, recvbuff, count, datatype, op, comm, stream, &used);
  float* last = (float*)recvbuff + count - 1;
  if (strcmp(fault, "bit") == 0 && rank == 1) *(char*)last ^= 1;
  if (strcmp(fault, "element") == 0) *last += 1;
  if (strcmp(fault, "nan") == 0) *last = NAN;
  for (int i = 0; strcmp(fault, "halved") == 0 && i < 512; ++i) ((float*)recvbuff)[i] /= 2;
  return result;
}
