// Joins the job in which a launcher has started this command, through the public interface.
#pragma once

#include <memory>
#include <vector>

#include "cli/network.h"
#include "hccl/hccl.h"
#include "topology/location.h"

namespace hccl {

class LiveJob {
 public:
  static StatusOr<std::unique_ptr<LiveJob>> Join();
  ~LiveJob();

  hcclComm_t comm() const { return comm_; }
  int rank() const { return rank_; }
  const std::vector<Location>& locations() const { return locations_; }
  const Network& network() const { return network_; }

 private:
  LiveJob() = default;
  Status Start();

  hcclComm_t comm_ = nullptr;
  int rank_ = 0;
  std::vector<Location> locations_;
  Network network_;
};

}  // namespace hccl
