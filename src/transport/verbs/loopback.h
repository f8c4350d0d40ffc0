// Queue pairs from each of a link's rails to itself, by which a NIC finishes a receive into GPU
// memory. They outlast the link's break, since frames that had arrived are still delivered.
//
// A completion does not say that the NIC's writes have reached the GPU. But on PCIe a read cannot
// pass earlier writes, so each transfer is followed by a GPUDirect flush: a READ of its last byte
// by the same NIC.
#pragma once

#include <vector>

#include "transport/verbs/queue_pair.h"

namespace hccl::verbs {

class VerbsLane;

class Loopback {
 public:
  struct Job {
    VerbsLane* lane = nullptr;  // Null if the place is free.
    std::span<std::byte> destination;
    RegionUse target;
    Buffer* buffer = nullptr;  // The flush reads into its header.
    // If this is set, the job only flushes the READ that fetched that frame on `rail`. Otherwise it
    // is an upload, which first writes the body of `buffer` to the GPU, on any rail.
    std::optional<uint64_t> frame;
    int rail = 0;
    bool posted = false;
  };

  Loopback(VerbsLink& link, CommonState& common) : link_(link), common_(common) {}
  Loopback(const Loopback&) = delete;
  ~Loopback();

  // Returns whether the rail has a loopback. It connects on first use, and a while after a failure.
  bool WorksOn(int rail);
  void Add(Job job);
  bool busy() const { return pending_ > 0; }
  void Transmit();

  // A write that fails is made again. A lane is told of a flush that fails.
  void OnDone(uint64_t place, bool succeeded);
  void OnFailure(const QueuePair& queue_pair, const Status& cause);
  void FailRail(int rail, const Status& cause);
  // Gives all queue pairs to the link, to be drained.
  void Close();

 private:
  struct Loop {
    std::unique_ptr<QueuePair> queue_pair;
    rails::Clock::time_point retry_at;
    bool warned = false;
  };

  Status Connect(int rail);
  bool ChooseRail(Job& job);

  VerbsLink& link_;
  CommonState& common_;
  std::vector<Loop> loops_;  // By rail, once one is needed.
  std::vector<Job> jobs_;
  size_t pending_ = 0;
};

}  // namespace hccl::verbs
