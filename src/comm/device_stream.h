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
  Stream* stream;  // Null to block.
  Launch launch;
  Communicator* communicator;  // Null for a sequencer's launch.
};

// Its Stream's lock is held in all calls but Synchronize.
class DeviceStream {
 public:
  virtual ~DeviceStream() = default;

  // Ties the launches on all device streams among `requests` to those, calls `ring` to submit them,
  // and then enqueues the devices' part. It clears the submitter of a request that it captures.
  virtual Status Escort(std::span<StreamRequest> requests, absl::FunctionRef<Status()> ring) = 0;

  virtual bool IsCapturing() = 0;
  virtual Status Synchronize() = 0;
  virtual StatusOr<bool> IsIdle() = 0;
  // Lets go of what the launches that have ended were using, and returns whether all have. If
  // the device has failed, it fails the rest.
  virtual bool Sweep() = 0;
  // Whether a launch has failed whose error the program has yet to read, here or from its
  // communicator.
  virtual bool HasUnreadError() = 0;
  // The stream has drained, and the program is being given its error. Returns that of a replay.
  virtual Status MarkErrorsRead() = 0;
  // Fails the launches that the device has yet to reach, since it never will.
  virtual void Break(const Status& why) = 0;
};

}  // namespace hccl
