// A seeded series of calls of every kind, the same on all ranks. Whatever succeeds is checked.
#pragma once

#include <random>

#include "failure/jobs.h"

namespace hccl::failure {

// Whether the calling thread is in the test's own code, as opposed to the library's.
inline thread_local bool in_test_code = false;

class Traffic {
 public:
  // If it `registers`, each call's buffers are registered for that call. If it is `large`, many
  // calls are large enough for engines to share.
  Traffic(const Rank& me, uint64_t seed, bool registers = false, bool large = false)
      : me_(me), random_(seed), registers_(registers), large_(large) {}

  hcclResult_t Next();
  // Whether `mine` holds on any rank.
  hcclResult_t Any(bool mine, bool& any) const;

 private:
  const Rank& me_;
  std::mt19937_64 random_;
  const bool registers_;
  const bool large_;
  int step_ = 0;
};

}  // namespace hccl::failure
