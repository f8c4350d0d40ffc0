// One rank's part in a case: where its input goes, and what its output must then be.
#pragma once

#include <cstddef>
#include <vector>

#include "call.h"
#include "job.h"
#include "pattern.h"

namespace hccl::perf {

class Workload {
 public:
  // It starts `unalign` elements into the buffers.
  Workload(const Case& c, bool in_place, const Pattern& pattern, Job& job, size_t unalign)
      : Workload(c, in_place, pattern, job, unalign, job.buffers()) {}
  Workload(const Case& c, bool in_place, const Pattern& pattern, Job& job, size_t unalign,
           Buffers buffers);

  const Call& call() const { return call_; }
  // Writes new values, so that an earlier result is no longer right. All ranks do this in step.
  void RewriteInput();
  // Reads all the output of a call on the latest input. In a lossy format, all ranks do this in
  // step.
  Deviation Compare(const std::byte* result) const;
  size_t CountWrong(const std::byte* result) const { return Compare(result).wrong; }

 private:
  // `count` elements at `offset` of the output, from `position` of the sequence of `source`.
  struct Piece {
    size_t offset;
    size_t count;
    int source;
    size_t position;
  };

  std::vector<Piece> ExpectedOutput() const;

  const Pattern& pattern_;
  Job& job_;
  Call call_;
  size_t input_count_ = 0;
  size_t shift_ = 0;  // Where in its sequence each rank's input starts.
  std::vector<Piece> expected_;
};

}  // namespace hccl::perf
