// Writes a trace to its file. It has a thread to itself, since a file system can stall, and
// neither the data path nor the control thread may.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/record_folder.h"
#include "comm/trace_file.h"

namespace hccl {

class TraceWriter {
 public:
  static constexpr size_t kBufferBytes = 4 << 20;
  static constexpr uint64_t kMostEvents = uint64_t{1} << 24;  // 1 GiB.

  // It fills in the header's process, clocks and length of the name. Each of the `workers` gets a
  // buffer.
  static StatusOr<std::unique_ptr<TraceWriter>> Start(RecordFolder::File file, TraceHeader header,
                                                      absl::string_view name, size_t workers,
                                                      uint64_t most_events = kMostEvents);
  TraceWriter(RecordFolder::File file, uint64_t most_events)
      : file_(std::move(file)), room_(most_events) {}
  ~TraceWriter() { Stop(); }

  TraceBuffer& buffer(size_t worker) { return buffers_[worker]; }
  // Writes what the buffers hold, and ends the file.
  void Stop();
  // Only the first call in a process logs, since all its traces share a folder.
  static void WarnOfEnd(const Status& why);

 private:
  void Run();
  void Flush(TraceBuffer& buffer);
  void Write(std::span<const TraceEvent> events);
  void NoteDropped(uint64_t count);

  const RecordFolder::File file_;
  std::deque<TraceBuffer> buffers_;
  std::thread thread_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;  // Guarded by mutex_.
  // The rest is the thread's.
  bool ended_ = false;
  uint64_t room_;
  uint64_t beyond_room_ = 0;
};

}  // namespace hccl
