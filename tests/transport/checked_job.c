/* Usage: checked_job BYTES STOP_FILE
   Runs collectives on new numbers in every round, and checks every element, until STOP_FILE exists.
   Rank 0 prints a line for each round. scripts/cut-rails cuts the network under it. */
#include <hccl/hccl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static hcclComm_t comm;
static int rank;
static int ranks;
static uint32_t round_number;

static void Check(hcclResult_t result) {
  if (result == hcclSuccess) return;
  fprintf(stderr, "job: rank %d failed: %s\n", rank, hcclGetLastError(comm));
  exit(1);
}

static uint32_t Value(int from, size_t index) {
  return ((uint32_t)index * 2654435761U + round_number * 40503U) * (uint32_t)(2 * from + 1);
}

static void Expect(const char* call, size_t index, uint32_t found, uint32_t right) {
  if (found == right) return;
  fprintf(stderr, "job: WRONG: element %zu of %s on rank %d in round %u is %u, not %u\n", index,
          call, rank, round_number, found, right);
  exit(3);
}

static void RunRound(uint32_t* input, uint32_t* output, size_t block) {
  const size_t count = block * ranks;
  for (size_t i = 0; i < count; ++i) input[i] = Value(rank, i);
  Check(hcclAlltoAll(input, output, block, hcclUint32, comm, NULL));
  for (size_t i = 0; i < count; ++i) {
    Expect("alltoall", i, output[i], Value((int)(i / block), rank * block + i % block));
  }
  /* A sum shows a frame that is reduced twice, and in place it overwrites what was sent. */
  if (round_number % 4 < 2) output = input;
  Check(hcclAllReduce(input, output, count, hcclUint32, hcclSum, comm, NULL));
  for (size_t i = 0; i < count; ++i) {
    Expect("allreduce", i, output[i], Value(0, i) * (uint32_t)(ranks * ranks));
  }
}

int main(int argc, char** argv) {
  const size_t bytes = argc == 3 ? strtoul(argv[1], NULL, 10) : 0;
  if (bytes < 4096) {
    fprintf(stderr, "usage: checked_job BYTES STOP_FILE, with at least 4096 bytes\n");
    return 2;
  }
  Check(hcclCommInitFromEnv(&comm));
  Check(hcclCommUserRank(comm, &rank));
  Check(hcclCommCount(comm, &ranks));
  void* memory[2] = {malloc(2 * bytes), NULL};
  Check(hcclMemAlloc(&memory[1], 2 * bytes));
  const size_t count = bytes / sizeof(uint32_t);
  for (int32_t stop = 0; stop == 0; ++round_number) {
    uint32_t* input = memory[round_number % 2];
    RunRound(input, input + count, count / ranks - round_number % 61);
    stop = access(argv[2], F_OK) == 0;
    Check(hcclAllReduce(&stop, &stop, 1, hcclInt32, hcclMax, comm, NULL));
    if (rank == 0) fprintf(stderr, "job: round %u\n", round_number);
  }
  hcclCounters_t counters = HCCL_COUNTERS_INITIALIZER;
  Check(hcclCommGetCounters(comm, HCCL_ALL_PEERS, &counters));
  printf("rank %d sent %llu frames again\n", rank, (unsigned long long)counters.retries);
  Check(hcclMemFree(memory[1]));
  free(memory[0]);
  Check(hcclCommDestroy(comm));
  return 0;
}
