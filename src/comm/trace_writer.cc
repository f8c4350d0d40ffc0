#include "comm/trace_writer.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "base/log.h"
#include "base/process.h"

namespace hccl {
namespace {

constexpr std::chrono::milliseconds kDrainPeriod{20};

// A steady clock starts with the kernel, and a time namespace can shift it. Virtual machines that
// were cloned while running share the boot id, but not the name.
std::string NameOfClock(const char* host) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return FormatText("%s %s %s", boot,
                    std::filesystem::read_symlink("/proc/self/ns/time", ignored).string(), host);
}

absl::string_view StoredForm(std::span<const TraceEvent> events) {
  return {reinterpret_cast<const char*>(events.data()), events.size_bytes()};
}

}  // namespace

StatusOr<std::unique_ptr<TraceWriter>> TraceWriter::Start(RecordFolder::File file,
                                                          TraceHeader header,
                                                          absl::string_view name, size_t workers,
                                                          uint64_t most_events) {
  name = name.substr(0, TraceHeader::kLongestName);
  header.name_bytes = name.size();
  header.process = getpid();
  NameOfClock(header.host.data()).copy(header.clock.data(), header.clock.size() - 1);
  header.steady = SteadyNanoseconds();
  header.wall =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  HCCL_RETURN_IF_ERROR(file.Begin(std::string(reinterpret_cast<const char*>(&header), sizeof header)
                                      .append(name.data(), name.size())));
  auto writer = std::make_unique<TraceWriter>(std::move(file), most_events);
  while (writer->buffers_.size() < workers) {
    HCCL_ASSIGN_OR_RETURN(Mapping memory, Mapping::Private(kBufferBytes));
    writer->buffers_.emplace_back(std::move(memory));
  }
  HCCL_ASSIGN_OR_RETURN(writer->thread_,
                        StartThread("hccl-trace", [self = writer.get()] { self->Run(); }));
  return writer;
}

void TraceWriter::WarnOfEnd(const Status& why) {
  static std::atomic<bool> has_warned{false};
  if (has_warned.exchange(true)) return;
  Log(LogLevel::kWarn, "%s; tracing stops, and the job goes on", why.message());
}

void TraceWriter::Run() try {
  for (bool stopping = false; !stopping;) {
    {
      std::unique_lock lock(mutex_);
      stopping = stop_.wait_for(lock, kDrainPeriod, [this] { return stopping_; });
    }
    for (TraceBuffer& buffer : buffers_) Flush(buffer);
  }
  NoteDropped(beyond_room_);
} catch (const std::bad_alloc&) {
  // Only a warning needs memory, and it comes when the file is at its end anyway.
}

void TraceWriter::Stop() {
  if (const std::lock_guard lock(mutex_); std::exchange(stopping_, true)) return;
  stop_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void TraceWriter::Flush(TraceBuffer& buffer) {
  const uint64_t dropped = buffer.Drain([this](std::span<const TraceEvent> events) {
    const size_t fitting = std::min<uint64_t>(events.size(), room_);
    Write(events.first(fitting));
    room_ -= fitting;
    beyond_room_ += events.size() - fitting;
    if (fitting > 0 && room_ == 0) {
      Log(LogLevel::kWarn, "%s is full, and later events are dropped", file_.path);
    }
  });
  if (room_ > 0) {
    NoteDropped(dropped);
  } else {
    beyond_room_ += dropped;
  }
}

void TraceWriter::NoteDropped(uint64_t count) {
  if (count == 0) return;
  const int64_t now = SteadyNanoseconds();
  TraceEvent event = {
      .begin = now, .end = now, .type = TraceEvent::Type::kDropped, .operation = {.peer = 0}};
  event.dropped = count;
  Write({&event, 1});
}

// A full disk ends the trace, and not the job.
void TraceWriter::Write(std::span<const TraceEvent> events) {
  if (ended_) return;
  const Status status = file_.Append(StoredForm(events));
  ended_ = !status.ok();
  if (ended_) WarnOfEnd(status);
}

}  // namespace hccl
