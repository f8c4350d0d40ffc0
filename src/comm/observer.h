// What a communicator shows of its work: counters, the flight recorder's file, and its trace.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "base/settings.h"
#include "comm/record_folder.h"
#include "offload/worker.h"
#include "topology/topology.h"

namespace hccl {

class TraceWriter;

class Observer {
 public:
  struct Subject {
    int rank;
    int ranks;
    std::string name;
  };

  Observer(Worker& worker, const Settings& settings, const Subject& subject,
           const Topology& topology);
  ~Observer();

  // It must be called before any launch. `id` is the communicator's, and the same on all ranks. A
  // file that cannot be written is a warning, here and later.
  Status Start(uint64_t id);
  // The twin's work counts as this communicator's. The twin ends first.
  void Include(Observer& twin);
  // The control thread calls it, before the pending launches are failed.
  void OnFailure(const Status& error);
  // The process is exiting, and this object will not be destroyed.
  void OnExit();

  // Gives the counters for the link to a peer, or else for the whole communicator.
  Counters Count(std::optional<int> peer);

 private:
  std::string FileStem() const;
  Status StartTrace();
  Status WriteRecord(const Status& error);
  void LogTail();

  Worker& worker_;
  const Settings& settings_;
  const Subject subject_;
  const std::string host_;
  std::atomic<Observer*> twin_{nullptr};
  std::atomic<bool> is_twin_{false};
  // These are written before started_ is set.
  uint64_t id_ = 0;
  std::optional<RecordFolder> record_folder_;
  std::shared_ptr<TraceWriter> trace_;
  std::atomic<bool> started_{false};
  bool has_failed_ = false;  // Only the control thread uses it.
};

}  // namespace hccl
