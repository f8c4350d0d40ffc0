// A launcher's key-value store, and how ranks find rank 0 through one.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "control/address.h"

namespace hccl {

class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // Publishes this rank's one value, and waits until all ranks have. It gives hcclTimeout if they
  // have not in time.
  virtual Status Exchange(const std::string& value, std::chrono::milliseconds timeout) = 0;
  virtual StatusOr<std::string> Read(int rank) = 0;
  // Says that nothing more will be read. A store that cannot disconnect yet does so at exit.
  virtual void Release() = 0;
  // If a rank can exchange only once, a path that is its own and goes with the job. Otherwise
  // empty.
  virtual std::string FileForLaterPrograms() const = 0;
};

struct StoreRendezvous {
  // This is rank 0's address on a network that it shares with another host. It is not set for a job
  // on one host.
  std::optional<Address> address;
  std::array<char, 32> secret{};
};

// The first call in a process is collective over the job. Later ones give the same result.
StatusOr<StoreRendezvous> RendezvousThroughStore(KeyValueStore& store, const Settings& settings);

}  // namespace hccl
