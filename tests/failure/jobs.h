// Runs jobs in forked processes, several side by side. GoogleTest's assertions work in a rank. A
// job that hangs or crashes fails the test, and no process outlives it.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <chrono>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "hccl/hccl.h"

namespace hccl::failure {

using namespace std::chrono_literals;

// Counts of int32: one that fits any slot, and one that no link can hold whole.
inline constexpr size_t kSmall = 4;
inline constexpr size_t kLarge = size_t{1} << 20;

struct Way {
  const char* transport = "shm";
  const char* mode = "auto";
  bool on_stream = false;
};
// Both transports, blocking and on a stream.
std::vector<Way> MainWays();
// Those in each mode.
std::vector<Way> AllWays();

struct Job {
  int ranks = 2;
  Way way;
  std::string note;  // Shown with failures.
  bool as_threads = false;
  int nested_ranks = 0;  // Those of a job that it starts, which count as running side by side.
};

struct Board;

// One rank's view of its job.
class Rank {
 public:
  Rank(const Job& job, int me, Board& board)
      : rank(me),
        ranks(job.ranks),
        number(me),
        size(job.ranks),
        on_stream_(job.way.on_stream),
        board_(board) {}

  // Rank 0 makes the job's id, and the others wait for it.
  hcclUniqueId Id();
  hcclUniqueId& SharedId();
  hcclResult_t TryJoin(hcclConfig_t* config = nullptr);
  // Ends the process on failure.
  void Join(hcclConfig_t* config = nullptr);
  // Joins and sums, which connects links.
  void JoinAndSum();
  // As a launcher would start it, with rank 0 at `address` unless that is empty. Returns false for
  // a spare that was never needed.
  bool JoinWithSpares(int spares, const std::string& address = "");
  // Destroys the stream and the communicator.
  void Leave();
  // Destroys the communicator, and goes on with the next.
  void MoveTo(hcclComm_t next);
  // Ends the process on failure.
  void Recover();
  // These go on with the new communicator, if there is one.
  hcclResult_t TryRecover();
  hcclResult_t Shrink(std::vector<int> excluded, int flags = HCCL_SHRINK_ABORT);
  std::vector<int> FailedRanks() const;

  // Waits for a call that was made on `stream`.
  hcclResult_t Finish(hcclResult_t submitted) const;
  // An allreduce. If it succeeds, its values are checked.
  hcclResult_t Sum(size_t count = kSmall) const;
  hcclResult_t SumUntilError(size_t count) const;
  hcclResult_t AwaitAsyncError() const;

  // A barrier that does not use the library, nor wait for ranks that have ended.
  void Barrier();
  // A rank calls the first just before a call of the library. The second returns once these peers
  // have done so, and have come as far as they can by themselves or have ended.
  void WillBlock();
  void AwaitBlocked(const std::vector<int>& peers) const;
  // Returns once the ranks before this one in `order` are blocked, and then calls WillBlock.
  void ArriveInOrder(const std::vector<int>& order);
  pid_t PidOf(int peer) const;
  void LeaveBarriers();
  [[noreturn]] void Die();
  void Freeze();
  // All ranks call these. They return once the victims are gone, or stopped. A frozen rank returns
  // true when it wakes, and meets no more.
  void DieTogether(const std::vector<int>& victims);
  bool FreezeTogether(const std::vector<int>& victims);
  void Kill(const std::vector<int>& victims);
  // All the others call it.
  void Thaw(const std::vector<int>& frozen);
  void AwaitEndOf(int peer) const;

  const int rank;
  const int ranks;
  int number;  // This and the next are in `comm`, and may change with it.
  int size;
  hcclComm_t comm = nullptr;
  hcclStream_t stream = nullptr;  // Null in the ways that block.

 private:
  const bool on_stream_;
  Board& board_;
};

// The process that holds it must have no other thread.
class Jobs {
 public:
  explicit Jobs(int ranks_side_by_side = 24) : ranks_side_by_side_(ranks_side_by_side) {}
  Jobs(const Jobs&) = delete;
  ~Jobs() { WaitUntilRanksAtMost(0); }

  // Each process ends with exit() when its `body` returns.
  void Start(const Job& job, const std::function<void(Rank&)>& body);

 private:
  struct Running {
    Job job;
    Board* board;
    std::vector<pid_t> pids;
    std::chrono::steady_clock::time_point deadline;
  };

  static bool Conclude(const Running& running);
  void WaitUntilRanksAtMost(int most);

  const int ranks_side_by_side_;
  std::list<Running> running_;
};

// Forks a child that runs `body` and then exit(), with status 1 if an assertion failed. It is
// killed if the calling thread ends first.
pid_t Fork(const std::function<void()>& body);
testing::AssertionResult ExitsCleanly(pid_t child);

// These look at this thread's last error.
testing::AssertionResult Ok(hcclResult_t result);
testing::AssertionResult Failed(hcclResult_t result, hcclResult_t expected,
                                const std::vector<std::string>& phrases = {},
                                hcclComm_t comm = nullptr);

inline std::string Named(int rank) { return "rank " + std::to_string(rank); }
void Sleep(std::chrono::microseconds duration);
// The job's deadline bounds the wait.
void Await(const std::function<bool()>& condition);

}  // namespace hccl::failure
