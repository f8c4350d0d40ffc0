// A device's own stream, with which a Stream's launches are ordered.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "comm/submitter.h"

namespace hccl {

class Communicator;
class Stream;

struct StreamRequest {
  StreamRequest(Submitter* its_submitter, Stream* its_stream, Launch&& its_launch,
                Communicator* its_communicator = nullptr)
      : submitter(its_submitter),
        stream(its_stream),
        launch(std::move(its_launch)),
        communicator(its_communicator) {}

  Submitter* submitter;
  Stream* stream;  // It is null for a blocking call.
  Launch launch;
  Communicator* communicator;  // Null for a sequencer's launch.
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
  // Fails the launches that the device has yet to reach, since it never will.
  virtual void Break(const Status& why) = 0;
};

}  // namespace hccl
