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

class Loopback {
 public:
  Loopback(VerbsLink& link, CommonState& common) : link_(link), common_(common) {}
  Loopback(const Loopback&) = delete;

  // Returns whether the rail has a loopback. It connects on first use, and a while after a failure.
  bool WorksOn(int rail);
  // Flushes a READ that has completed on the rail, and then reports it to the link.
  void FlushRead(const QueuePair::WrContext& read, int rail);
  // These two are as in DeviceAccess.
  bool Upload(const std::byte* data, std::span<std::byte> destination);
  bool uploading() const { return uploads_ > 0; }
  bool busy() const { return pending_ > 0; }
  void Transmit();

  // A write that fails is made again. The link is told of a flush that fails.
  void OnDone(uint64_t place, bool succeeded);
  void OnFailure(const QueuePair& queue_pair, const Status& cause);
  void FailRail(int rail, const Status& cause);
  // Gives all queue pairs to the link, to be drained.
  void Close();

 private:
  struct Job {
    network::RegionUse target;  // Null if the place is free.
    std::span<std::byte> destination;
    // An upload first writes this to the GPU, on any rail. Without it, the job only flushes `read`.
    network::Buffer upload;
    network::Request read;
    int rail = 0;
    bool posted = false;
  };
  struct Loop {
    std::unique_ptr<QueuePair> queue_pair;
    rails::Clock::time_point retry_at;
    bool warned = false;
  };

  Status Connect(int rail);
  void Add(Job job);
  bool ChooseRail(Job& job);

  VerbsLink& link_;
  CommonState& common_;
  std::vector<Loop> loops_;  // By rail, once one is needed.
  std::vector<Job> jobs_;
  size_t pending_ = 0;
  int uploads_ = 0;
};

}  // namespace hccl::verbs
