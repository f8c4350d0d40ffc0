/* hccl's C interface. Names, arguments, enum values and in-place rules follow NCCL's. */
#ifndef HCCL_HCCL_H_
#define HCCL_HCCL_H_

#include <stddef.h>
#include <stdint.h>

#define HCCL_MAJOR 0
#define HCCL_MINOR 2
#define HCCL_PATCH 0
#define HCCL_VERSION(major, minor, patch) ((major)*10000 + (minor)*100 + (patch))
#define HCCL_VERSION_CODE HCCL_VERSION(HCCL_MAJOR, HCCL_MINOR, HCCL_PATCH)

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct hcclComm* hcclComm_t;
typedef struct hcclStream* hcclStream_t;
typedef struct hcclGraph* hcclGraph_t;
typedef struct hcclWindow* hcclWindow_t;

#define HCCL_COMM_NULL NULL
#define HCCL_SPLIT_NOCOLOR (-1)
#define HCCL_SHRINK_DEFAULT 0
#define HCCL_SHRINK_ABORT 1
#define HCCL_ANY_PEER (-1)
#define HCCL_ALL_PEERS (-1)
#define HCCL_WIN_DEFAULT 0
#define HCCL_WIN_COLL_SYMMETRIC 1 /* accepted, and changes nothing */
#define HCCL_VALUE_FAILED UINT64_MAX
#define HCCL_UNIQUE_ID_BYTES 128

/* Where a new communicator's ranks meet, and the secret that admits them. */
typedef struct {
  char internal[HCCL_UNIQUE_ID_BYTES];
} hcclUniqueId;

typedef enum {
  hcclSuccess = 0,
  hcclUnhandledCudaError = 1,
  hcclSystemError = 2,     /* the operating system or a device refused */
  hcclInternalError = 3,   /* a bug in hccl */
  hcclInvalidArgument = 4, /* a bad argument or setting */
  hcclInvalidUsage = 5,    /* a call that is not allowed now, or ranks set up differently */
  hcclRemoteError = 6,     /* a peer died, left or failed */
  hcclInProgress = 7,
  hcclTimeout = 8,   /* no progress for HCCL_TIMEOUT */
  hcclMismatch = 64, /* ranks made different calls */
  hcclAborted = 65,  /* hcclCommAbort was called */
} hcclResult_t;

typedef enum {
  hcclInt8 = 0,
  hcclChar = 0,
  hcclUint8 = 1,
  hcclInt32 = 2,
  hcclInt = 2,
  hcclUint32 = 3,
  hcclInt64 = 4,
  hcclUint64 = 5,
  hcclFloat16 = 6,
  hcclHalf = 6,
  hcclFloat32 = 7,
  hcclFloat = 7,
  hcclFloat64 = 8,
  hcclDouble = 8,
  hcclBfloat16 = 9,
  hcclFloat8e4m3 = 10,
  hcclFloat8e5m2 = 11,
  hcclInt16 = 64,
  hcclUint16 = 65,
  hcclBool = 66,
} hcclDataType_t;

/* Operations made by hcclRedOpCreatePreMulSum start at 256. */
typedef enum {
  hcclSum = 0,
  hcclProd = 1,
  hcclMax = 2,
  hcclMin = 3,
  hcclAvg = 4,
  hcclBand = 64,
  hcclBor = 65,
  hcclBxor = 66,
  hcclMaxRedOp = 0x7fffffff,
} hcclRedOp_t;

typedef enum {
  hcclScalarDevice = 0,        /* read each time that an operation starts to run */
  hcclScalarHostImmediate = 1, /* read once, by hcclRedOpCreatePreMulSum */
} hcclScalarResidence_t;

/* Settings for one communicator. Start from HCCL_CONFIG_INITIALIZER. */
typedef struct {
  size_t size;          /* sizeof(hcclConfig_t), so that the struct can grow */
  const char* commName; /* shown in messages; may be NULL */
  int64_t timeoutMs;    /* overrides HCCL_TIMEOUT when above 0 */
  const int* abortFlag; /* another thread stores nonzero here to end the start-up; may be NULL */
} hcclConfig_t;

#define HCCL_CONFIG_INITIALIZER \
  { sizeof(hcclConfig_t), NULL, 0, NULL }

hcclResult_t hcclGetVersion(int* version);
const char* hcclGetErrorString(hcclResult_t result);
/* A sentence on what failed: the error that broke `comm` if there is one, and otherwise this
   thread's last. `comm` may be NULL. The text lasts until this thread's next hccl call. */
const char* hcclGetLastError(hcclComm_t comm);

/* Communicators. One rank makes an id and gives it to the others. An id serves once. */
hcclResult_t hcclGetUniqueId(hcclUniqueId* uniqueId);
hcclResult_t hcclCommInitRank(hcclComm_t* comm, int nranks, hcclUniqueId commId, int rank);
hcclResult_t hcclCommInitRankConfig(hcclComm_t* comm, int nranks, hcclUniqueId commId, int rank,
                                    hcclConfig_t* config);
/* Joins the job started by hccl run, mpirun, mpiexec, srun or torchrun. Run alone, it gives one
   rank. With only part of a launcher's variables, it is an error. A spare waits here until it takes
   a lost rank's place, or gets NULL when the job ends. */
hcclResult_t hcclCommInitFromEnv(hcclComm_t* comm);
/* Ranks of one color form a communicator, ordered by key. HCCL_SPLIT_NOCOLOR gives NULL. */
hcclResult_t hcclCommSplit(hcclComm_t comm, int color, int key, hcclComm_t* newcomm,
                           hcclConfig_t* config);
/* Waits for pending work, up to the timeout, and frees the communicator. */
hcclResult_t hcclCommDestroy(hcclComm_t comm);
/* Fails pending work with hcclAborted and frees the communicator. Any thread may call it, and
   calling it again does nothing. */
hcclResult_t hcclCommAbort(hcclComm_t comm);
/* Changes this rank's timeout, for pending work too. Any thread may call it. */
hcclResult_t hcclCommSetTimeout(hcclComm_t comm, int64_t timeoutMs);
hcclResult_t hcclCommCount(hcclComm_t comm, int* count);
hcclResult_t hcclCommUserRank(hcclComm_t comm, int* rank);
hcclResult_t hcclCommGetAsyncError(hcclComm_t comm, hcclResult_t* asyncError);

/* Recovery. Each of these makes a new communicator, and `comm` is still to be destroyed. */

/* The ranks that died, left or were given up, in order. `*count` is the room in `ranks`, and then
   their number, even if that is more. */
hcclResult_t hcclCommGetFailedRanks(hcclComm_t comm, int* ranks, int* count);
/* All ranks but the excluded call it, and close the gaps in their numbers. HCCL_SHRINK_ABORT ends
   the work on `comm`, which may be broken. If more ranks have failed than are excluded, all get an
   error, and can ask for the failed ranks and call again. */
hcclResult_t hcclCommShrink(hcclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            hcclComm_t* newcomm, hcclConfig_t* config, int shrinkFlags);
/* The same with the abort flag, for whichever ranks have failed or do not call it in time. Spares
   (HCCL_SPARES) take their numbers, and only the gaps that remain are closed. */
hcclResult_t hcclCommRecover(hcclComm_t comm, hcclComm_t* newcomm, hcclConfig_t* config);
/* One rank makes an id and gives it to the newcomers, which pass it with no `comm` and their rank.
   The others keep their numbers, and pass rank -1 and, but for that one, no id. */
hcclResult_t hcclCommGetUniqueId(hcclComm_t comm, hcclUniqueId* uniqueId);
hcclResult_t hcclCommGrow(hcclComm_t comm, int nRanks, const hcclUniqueId* uniqueId, int rank,
                          hcclComm_t* newcomm, hcclConfig_t* config);

/* What this rank has done on a communicator. Start from HCCL_COUNTERS_INITIALIZER. */
typedef struct {
  size_t size; /* sizeof(hcclCounters_t), so that the struct can grow */
  uint64_t operations;
  uint64_t bytesSent;
  uint64_t bytesReceived;
  uint64_t retries; /* frames sent again after a path failed */
  uint64_t worstLatencyNs;
} hcclCounters_t;

#define HCCL_COUNTERS_INITIALIZER \
  { sizeof(hcclCounters_t), 0, 0, 0, 0, 0 }

/* For the link to `peer`, or with HCCL_ALL_PEERS for the whole communicator. */
hcclResult_t hcclCommGetCounters(hcclComm_t comm, int peer, hcclCounters_t* counters);

/* Memory. Any memory works in every call. Ranks on one host read memory from hcclMemAlloc in place,
   and verbs uses RDMA on it, as on registered memory. A forked child can read it, and its writes
   stay its own. */
hcclResult_t hcclMemAlloc(void** ptr, size_t size);
hcclResult_t hcclMemFree(void* ptr);
hcclResult_t hcclCommRegister(hcclComm_t comm, void* buff, size_t size, void** handle);
hcclResult_t hcclCommDeregister(hcclComm_t comm, void* handle);

/* Streams. Work on a stream runs in order while the caller goes on. A NULL stream blocks. */
hcclResult_t hcclStreamCreate(hcclStream_t* stream);
/* Waits for the stream's work, and returns the first error since the last report. */
hcclResult_t hcclStreamSynchronize(hcclStream_t stream);
/* The same without waiting: hcclInProgress while work is pending. */
hcclResult_t hcclStreamQuery(hcclStream_t stream);
/* While `paused` is not 0, the stream's operations do not time out, as suits a receive that is
   posted long before its message. A peer that dies or leaves still fails them. If only such
   receives are pending, and have no data yet, hcclCommDestroy fails them and does not wait. Any
   thread may call it. */
hcclResult_t hcclStreamPauseTimeout(hcclStream_t stream, int paused);
/* Waits for the stream's work, and frees the stream. */
hcclResult_t hcclStreamDestroy(hcclStream_t stream);
/* Holds the stream's later work back until `*word` is at least `value`. */
hcclResult_t hcclStreamWaitValue(hcclStream_t stream, const uint64_t* word, uint64_t value);
/* Stores `value` once the stream's earlier work has ended, or HCCL_VALUE_FAILED if it has failed.
 */
hcclResult_t hcclStreamWriteValue(hcclStream_t stream, uint64_t* word, uint64_t value);
/* Calls `callback` with the result of the stream's earlier work, on a thread that runs streams. It
   must be short, and must not call hccl. */
typedef void (*hcclStreamCallback_t)(hcclResult_t result, void* userData);
hcclResult_t hcclStreamAddCallback(hcclStream_t stream, hcclStreamCallback_t callback,
                                   void* userData);

/* Graphs. Between begin and end, the stream's calls are recorded with their buffers, and not run. A
   captured call matches only a captured call of its peers. */
hcclResult_t hcclStreamBeginCapture(hcclStream_t stream);
hcclResult_t hcclStreamEndCapture(hcclStream_t stream, hcclGraph_t* graph);
/* Runs the calls. Those that share no memory overlap. */
hcclResult_t hcclGraphLaunch(hcclGraph_t graph, hcclStream_t stream);
/* Engines run the graph once per increment of *trigger, then store the number of runs in *done
   (HCCL_VALUE_FAILED after a failure). Both words must last until the graph is destroyed. */
hcclResult_t hcclGraphArm(hcclGraph_t graph, const uint64_t* trigger, uint64_t* done);
/* Shows the graph as "text", "json" or "dot". The text lasts until this thread's next such call. */
hcclResult_t hcclGraphDescribe(hcclGraph_t graph, const char* format, const char** text);
/* Launches that are pending still run. For an armed graph, it waits for the runs that were
   triggered, and returns their error. */
hcclResult_t hcclGraphDestroy(hcclGraph_t graph);

/* Groups. The calls between start and end are submitted together, by the outermost end. */
hcclResult_t hcclGroupStart(void);
hcclResult_t hcclGroupEnd(void);

/* Start from HCCL_SIM_INFO_INITIALIZER. */
typedef struct {
  size_t size;         /* sizeof(hcclSimInfo_t), so that the struct can grow */
  float estimatedTime; /* in microseconds */
} hcclSimInfo_t;

#define HCCL_SIM_INFO_INITIALIZER \
  { sizeof(hcclSimInfo_t), -1 }

/* Ends the outermost group without running its calls, and gives their time by the cost model. It
   involves no other rank. */
hcclResult_t hcclGroupSimulateEnd(hcclSimInfo_t* simInfo);

/* A sum in which each rank first multiplies its input by its own `*scalar`, of `datatype`. */
hcclResult_t hcclRedOpCreatePreMulSum(hcclRedOp_t* op, void* scalar, hcclDataType_t datatype,
                                      hcclScalarResidence_t residence, hcclComm_t comm);
hcclResult_t hcclRedOpDestroy(hcclRedOp_t op, hcclComm_t comm);

/* In place when sendbuff == recvbuff. */
hcclResult_t hcclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                           hcclStream_t stream);
hcclResult_t hcclReduce(const void* sendbuff, void* recvbuff, size_t count, hcclDataType_t datatype,
                        hcclRedOp_t op, int root, hcclComm_t comm, hcclStream_t stream);
hcclResult_t hcclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           hcclDataType_t datatype, int root, hcclComm_t comm, hcclStream_t stream);
/* `count` elements go to each rank. */
hcclResult_t hcclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          hcclDataType_t datatype, hcclComm_t comm, hcclStream_t stream);
/* Counts and offsets are in elements, one for each rank, and are copied by the call. In place
   needs the same counts and offsets on both sides. */
hcclResult_t hcclAlltoAllv(const void* send, const size_t* sendCounts, const size_t* sendOffsets,
                           void* recv, const size_t* recvCounts, const size_t* recvOffsets,
                           hcclDataType_t type, hcclComm_t comm, hcclStream_t stream);
/* Counts and offsets are read when the operation runs, and NULL offsets mean packed blocks. The
   blocks arrive packed in rank order, with their counts in recvCounts. Capacities are in elements.
   If more arrives than fits, the communicator fails, and nothing is written. */
hcclResult_t hcclAlltoAllvDynamic(const void* send, size_t sendCapacity, const size_t* sendCounts,
                                  const size_t* sendOffsets, void* recv, size_t recvCapacity,
                                  size_t* recvCounts, hcclDataType_t type, hcclComm_t comm,
                                  hcclStream_t stream);

/* In place when sendbuff == recvbuff + rank * count. */
hcclResult_t hcclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           hcclDataType_t datatype, hcclComm_t comm, hcclStream_t stream);
hcclResult_t hcclGather(const void* sendbuff, void* recvbuff, size_t count, hcclDataType_t datatype,
                        int root, hcclComm_t comm, hcclStream_t stream);

/* In place when recvbuff == sendbuff + rank * count. */
hcclResult_t hcclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                               hcclStream_t stream);
hcclResult_t hcclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         hcclDataType_t datatype, int root, hcclComm_t comm, hcclStream_t stream);

hcclResult_t hcclBarrier(hcclComm_t comm, hcclStream_t stream);

/* The lossy formats in which float32, bfloat16 and float16 may cross a network. */
typedef enum {
  hcclWireExact = 0,
  hcclWireBfloat16 = 1,
  hcclWireInt8 = 2,
  hcclWireMxfp8 = 3,
  hcclWireNvfp4 = 4,
} hcclWire_t;

/* Options for one call, which all ranks give alike. Start from HCCL_COLLCONFIG_INITIALIZER. */
typedef struct {
  size_t size;           /* sizeof(hcclCollConfig_t), so that the struct can grow */
  const char* algorithm; /* as in HCCL_ALGO; NULL leaves the choice to the library */
  hcclWire_t wire;       /* the format of floats on every link that is not shared memory */
  const char* wireTier;  /* if set, only from this tier outward */
} hcclCollConfig_t;

#define HCCL_COLLCONFIG_INITIALIZER \
  { sizeof(hcclCollConfig_t), NULL, hcclWireExact, NULL }

/* The collectives with options, which are read before the call returns. NULL gives the plain call.
 */
hcclResult_t hcclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config);
hcclResult_t hcclReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                              hcclDataType_t datatype, hcclRedOp_t op, int root, hcclComm_t comm,
                              hcclStream_t stream, const hcclCollConfig_t* config);
hcclResult_t hcclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 hcclDataType_t datatype, int root, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config);
hcclResult_t hcclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count,
                                hcclDataType_t datatype, hcclComm_t comm, hcclStream_t stream,
                                const hcclCollConfig_t* config);
hcclResult_t hcclAlltoAllvConfig(const void* send, const size_t* sendCounts,
                                 const size_t* sendOffsets, void* recv, const size_t* recvCounts,
                                 const size_t* recvOffsets, hcclDataType_t type, hcclComm_t comm,
                                 hcclStream_t stream, const hcclCollConfig_t* config);
hcclResult_t hcclAlltoAllvDynamicConfig(const void* send, size_t sendCapacity,
                                        const size_t* sendCounts, const size_t* sendOffsets,
                                        void* recv, size_t recvCapacity, size_t* recvCounts,
                                        hcclDataType_t type, hcclComm_t comm, hcclStream_t stream,
                                        const hcclCollConfig_t* config);
hcclResult_t hcclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount,
                                 hcclDataType_t datatype, hcclComm_t comm, hcclStream_t stream,
                                 const hcclCollConfig_t* config);
hcclResult_t hcclGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                              hcclDataType_t datatype, int root, hcclComm_t comm,
                              hcclStream_t stream, const hcclCollConfig_t* config);
hcclResult_t hcclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount,
                                     hcclDataType_t datatype, hcclRedOp_t op, hcclComm_t comm,
                                     hcclStream_t stream, const hcclCollConfig_t* config);
hcclResult_t hcclScatterConfig(const void* sendbuff, void* recvbuff, size_t count,
                               hcclDataType_t datatype, int root, hcclComm_t comm,
                               hcclStream_t stream, const hcclCollConfig_t* config);

/* Gives values in host memory, in place, the result of encoding and decoding them, as for error
   feedback. A format takes 64 values at a time, counted from the first. */
hcclResult_t hcclQuantize(void* values, size_t count, hcclDataType_t datatype, hcclWire_t wire);

/* A send matches the peer's next receive from this rank, which has the same count and type. Put
   sends and receives that depend on each other in one group. */
hcclResult_t hcclSend(const void* sendbuff, size_t count, hcclDataType_t datatype, int peer,
                      hcclComm_t comm, hcclStream_t stream);
hcclResult_t hcclRecv(void* recvbuff, size_t count, hcclDataType_t datatype, int peer,
                      hcclComm_t comm, hcclStream_t stream);
/* The same with a tag from 0 up; the calls above use 0. Messages with different tags may be
   received in any order. A receive may be from HCCL_ANY_PEER. `source`, unless NULL, is told the
   sender. */
hcclResult_t hcclSendTagged(const void* sendbuff, size_t count, hcclDataType_t datatype, int peer,
                            int tag, hcclComm_t comm, hcclStream_t stream);
hcclResult_t hcclRecvTagged(void* recvbuff, size_t count, hcclDataType_t datatype, int peer,
                            int tag, int* source, hcclComm_t comm, hcclStream_t stream);

/* Windows. All ranks register one together, each with memory of any kind and size. Engines serve
   the accesses to it. Each rank deregisters on its own, once the others are done with its part. */
hcclResult_t hcclCommWindowRegister(hcclComm_t comm, void* buff, size_t size, hcclWindow_t* win,
                                    int winFlags);
hcclResult_t hcclCommWindowDeregister(hcclComm_t comm, hcclWindow_t win);

/* Offsets are in bytes. A put ends once `localbuff` may be reused, and a get once it is filled. A
   peer applies one rank's accesses in the order in which they start. */
hcclResult_t hcclPut(const void* localbuff, size_t count, hcclDataType_t datatype, int peer,
                     hcclWindow_t peerWin, size_t peerWinOffset, hcclComm_t comm,
                     hcclStream_t stream);
hcclResult_t hcclGet(void* localbuff, size_t count, hcclDataType_t datatype, int peer,
                     hcclWindow_t peerWin, size_t peerWinOffset, hcclComm_t comm,
                     hcclStream_t stream);
/* Ends once this rank's earlier puts have been applied at `peer`, or at HCCL_ALL_PEERS. */
hcclResult_t hcclFlush(int peer, hcclComm_t comm, hcclStream_t stream);

/* A signal reaches the peer after the data before it. sigIdx is below 65536; ctx and flags are 0.
 */
hcclResult_t hcclPutSignal(const void* localbuff, size_t count, hcclDataType_t datatype, int peer,
                           hcclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, hcclComm_t comm, hcclStream_t stream);
hcclResult_t hcclSignal(int peer, int sigIdx, int ctx, unsigned int flags, hcclComm_t comm,
                        hcclStream_t stream);
/* Waits for `opCnt` more signals of each description, and uses them up. */
typedef struct {
  int opCnt;
  int peer;
  int sigIdx;
  int ctx;
} hcclWaitSignalDesc_t;
hcclResult_t hcclWaitSignal(int nDesc, const hcclWaitSignalDesc_t* signalDescs, hcclComm_t comm,
                            hcclStream_t stream);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif /* HCCL_HCCL_H_ */
