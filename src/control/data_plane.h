// What the control plane needs of the communicator that it serves. It calls these on its own
// thread.
#pragma once

#include "absl/functional/function_ref.h"
#include "base/label.h"
#include "control/diagnosis.h"
#include "transport/link_set.h"

namespace hccl {

class DataPlane {
 public:
  // Each worker has links of its own, to the same worker of its peers.
  virtual int worker_count() const = 0;
  virtual void WithLinks(int worker, absl::FunctionRef<void(LinkSet&)> use) = 0;
  // Returns an error if this rank's collective of the same number differed from `peer`'s.
  virtual Status CompareCall(int peer, const Label& call) = 0;
  // Reports this rank's operations and, unless `call` is null, its own call with that number.
  virtual RankReport ReportState(const Label* call) = 0;
  // Stops all progress. A call of Fail follows.
  virtual void Pause() = 0;
  // Delivers the communicator's first error. The other ranks have been told already.
  virtual void Fail(const Diagnosis& diagnosis) = 0;
  // Called ten times a second.
  virtual void Tick() = 0;

 protected:
  ~DataPlane() = default;
};

}  // namespace hccl
