// A device's own stream, with which a Stream's launches are ordered.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "scheduler/submitter.h"

namespace hccl {

class Communicator;
class Stream;

// A launch on its way to a stream.
struct StreamRequest {
  Launch launch;
  Submitter* submitter = nullptr;
  Stream* stream = nullptr;              // It is null for a blocking call.
  Communicator* communicator = nullptr;  // It is null for a command.
};

// The owning Stream holds its lock during every method except Synchronize.
class DeviceStream {
 public:
  virtual ~DeviceStream() = default;

  // Gives a gate to each launch in `requests` that is on a device stream, calls `submit` to hand
  // the launches to their workers, and then enqueues the devices' work. It clears the submitter of
  // a request that a graph captures, so that `submit` skips it.
  virtual Status Enqueue(std::span<StreamRequest> requests, absl::FunctionRef<Status()> submit) = 0;

  virtual bool IsCapturing() = 0;
  virtual Status Synchronize() = 0;
  virtual StatusOr<bool> IsIdle() = 0;
  // Releases the resources of finished launches, and returns whether all have finished. If the
  // device has failed, it fails the remaining launches.
  virtual bool Sweep() = 0;
  // Whether a launch has failed whose error the program has yet to read, here or from its
  // communicator.
  virtual bool HasUnreadError() = 0;
  // The caller has drained the stream and is about to report its error to the program. Returns the
  // error of a failed graph replay, if there is one.
  virtual Status MarkErrorsRead() = 0;
  // Synchronize or IsIdle has returned `error`. If that means that the device has failed, this
  // fails the launches that it has yet to reach, since it never will.
  virtual void OnError(const Status& error) = 0;
};

}  // namespace hccl
