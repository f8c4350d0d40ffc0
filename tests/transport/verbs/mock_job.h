// Ranks on the mock's devices, with real transports and executors that one thread runs by turns.
#pragma once

#include <deque>

#include "base/mapping.h"
#include "compiler/cost_model.h"
#include "offload/executor.h"
#include "transport/verbs/mock.h"

namespace hccl::verbs {

struct MockRails {
  int ports = 1;  // Of each rank. Rank 0 has the mock's first devices.
  int queue_pairs = 1;
  bool has_odp = false;
  size_t workers = 1;  // The rank is taken to have this many transports.
};

void InstallRanks(int ranks, const MockRails& rails);
std::unique_ptr<Transport> TransportOfRank(int rank, const Profile& profile,
                                           const MockRails& rails);
Profile ProfileOnVerbs(int ranks);
// With no `algorithm`, it takes the one that the library would.
std::shared_ptr<const PreparedPlan> PlanOfRank(const Collective& call, int rank,
                                               const Profile& profile,
                                               absl::string_view algorithm = "");

// Returns the peers in rank 0's plans for that call, at all sizes from 8 B to 1 GiB.
size_t PeersAtAnySize(Kind kind, const Profile& profile);

// Rank 0 with links to many peers, for all of which one transport stands in.
class MockHub {
 public:
  MockHub(const Profile& profile, size_t peers, const MockRails& rails);

  // Every peer sends a batch of frames of this size on each of a collective's first two channels,
  // and posts as many receives. Rank 0 makes no call meanwhile.
  void SendToHub(size_t bytes);
  // Rank 0 sends every peer a frame from ordinary memory, and gets one from each. It reads none of
  // them until all have come.
  void Exchange(size_t bytes);

 private:
  const int batch_;
  std::vector<std::byte> memory_;
  std::array<std::unique_ptr<Transport>, 2> transports_;
  std::vector<std::array<std::unique_ptr<Link>, 2>> links_;
};

// It makes one call again and again, in place. The devices must have been installed.
class MockJob {
 public:
  struct Options {
    Collective call;
    absl::string_view algorithm;
    bool registered = false;
    MockRails rails;
  };
  MockJob(const Profile& profile, const Options& options);

  int ranks() const { return static_cast<int>(ranks_.size()); }
  std::span<std::byte> memory(int rank) { return {ranks_[rank].memory.data(), bytes_}; }

  void Start();
  bool IsDone() const;
  // Makes a pass for the rank, as its worker would, and returns whether anything moved.
  bool Advance(int rank);
  // Makes the call on the virtual clock, where a pass takes no time, and returns its nanoseconds.
  // Rank 0 starts `late_ns` after the others, and makes no pass before.
  double RunOnClock(const mock::Timing& timing, double late_ns = 0);
  double done_at_ns(int rank) const { return ranks_[rank].done_at_ns; }

 private:
  struct Rank {
    explicit Rank(int ranks) : recorder(ranks) {}

    Mapping memory;
    Recorder recorder;
    std::unique_ptr<LinkSet> links;
    std::shared_ptr<const PreparedPlan> plan;
    std::unique_ptr<Executor> executor;
    bool done = true;
    double done_at_ns = 0;
  };

  void Connect(int dialer, int answerer);

  const Collective call_;
  const bool has_one_path_;
  size_t bytes_;
  std::deque<Rank> ranks_;
};

}  // namespace hccl::verbs
