/* Joins the launcher's job twice, and prints this process's place in it. */
#include <hccl/hccl.h>
#include <stdio.h>

int main(void) {
  int one = 1, ranks = 0, rank = -1;
  for (int round = 0; round < 2; ++round) {
    hcclComm_t comm = NULL;
    if (hcclCommInitFromEnv(&comm) != hcclSuccess || hcclCommUserRank(comm, &rank) != hcclSuccess ||
        hcclAllReduce(&one, &ranks, 1, hcclInt32, hcclSum, comm, NULL) != hcclSuccess ||
        hcclCommDestroy(comm) != hcclSuccess) {
      fprintf(stderr, "%s\n", hcclGetLastError(NULL));
      return 1;
    }
  }
  printf("%d/%d\n", rank, ranks);
  return 0;
}
