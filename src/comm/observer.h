// What a communicator shows of its work: counters, the flight recorder's file, and its trace.
#pragma once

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

  Observer(const Settings& settings, const Subject& subject, const Topology& topology);
  ~Observer();

  // It must be called before the worker's first launch. `id` is the communicator's, and the same on
  // all ranks. A file that cannot be written is a warning, here and later.
  void Watch(Worker& worker, uint64_t id);
  // The control thread calls it, before the pending launches are failed.
  void OnFailure(const Status& error);
  // The process is exiting, and this object will not be destroyed.
  void OnExit();

  // Gives the counters for the link to a peer, or else for the whole communicator.
  Counters Count(std::optional<int> peer);

 private:
  // Workers that share calls have their files in common. Any other has its own, under its own id.
  struct Watched {
    Worker* worker;
    std::vector<Worker*> with_sharers;
    uint64_t id;
    bool one_sided;
    std::optional<RecordFolder> record_folder;
    std::shared_ptr<TraceWriter> trace;
  };

  std::vector<Watched> AllWatched();
  std::string FileStem(const Watched& watched) const;
  Status StartTrace(Watched& watched);
  Status WriteRecord(const Watched& watched, const Status& error);
  void LogTail(Worker& worker) const;

  const Settings& settings_;
  const Subject subject_;
  const std::string host_;
  bool has_failed_ = false;  // Only the control thread uses it.
  Mutex mutex_;
  std::vector<Watched> watched_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace hccl
