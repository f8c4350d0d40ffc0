#include "failure/jobs.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <cstring>
#include <thread>

#include "control/environment.h"
#include "failure/probes.h"

namespace hccl::failure {

// Memory that a job's processes share.
struct Board {
  static constexpr int kEnded = INT_MAX;

  struct RankSlot {
    std::atomic<pid_t> pid;
    std::atomic<int> barriers;
    std::atomic<bool> will_block;
    std::atomic<bool> meant_to_die;
    std::atomic<bool> ended;
    std::atomic<bool> thawed;
  };

  hcclUniqueId id;
  std::atomic<bool> has_id;
  std::array<RankSlot, 128> slots;
};

namespace {

constexpr auto kHangGuard = 60s;

// A forked child inherits the failures of the test so far, which are not its own.
int inherited_failures = 0;

int Failures() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

std::string Describe(const Job& job) {
  return (testing::Message() << job.ranks << " ranks, " << job.way.transport << ", " << job.way.mode
                             << (job.way.on_stream ? ", on a stream " : ", blocking ") << job.note)
      .GetString();
}

void Configure(const Way& way) {
  ClearJobVariables();
  setenv("HCCL_SOCKET_IFNAME", "lo", 1);
  setenv("HCCL_DEBUG", "none", 1);
  setenv("HCCL_TRANSPORT", way.transport, 1);
  setenv("HCCL_MODE", way.mode, 1);
}

// It does not reap, so the id stays ours to signal.
bool HasEnded(pid_t pid) {
  siginfo_t info{};
  return waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == pid;
}

}  // namespace

std::vector<Way> MainWays() {
  return {
      {"shm", "auto", false}, {"shm", "auto", true}, {"tcp", "auto", false}, {"tcp", "auto", true}};
}

std::vector<Way> AllWays() {
  std::vector<Way> ways;
  for (const char* mode : {"auto", "host", "offload"}) {
    for (const Way& way : MainWays()) ways.push_back({way.transport, mode, way.on_stream});
  }
  return ways;
}

hcclUniqueId Rank::Id() {
  if (rank == 0 && !board_.has_id) {
    EXPECT_TRUE(Ok(hcclGetUniqueId(&board_.id)));
    board_.has_id = true;
  }
  Await([&] { return board_.has_id.load(); });
  return board_.id;
}

hcclUniqueId& Rank::SharedId() { return board_.id; }

hcclResult_t Rank::TryJoin(hcclConfig_t* config) {
  if (on_stream_ && stream == nullptr) {
    EXPECT_TRUE(Ok(hcclStreamCreate(&stream)));
  }
  return hcclCommInitRankConfig(&comm, ranks, Id(), rank, config);
}

void Rank::Join(hcclConfig_t* config) {
  EXPECT_TRUE(Ok(TryJoin(config)));
  if (comm == nullptr) _exit(1);
}

void Rank::JoinAndSum() {
  Join();
  EXPECT_TRUE(Ok(Sum()));
  Barrier();
}

bool Rank::JoinWithSpares(int spares, const std::string& address) {
  setenv("HCCL_TOKEN", std::to_string(PidOf(0)).c_str(), 1);
  setenv("HCCL_RANK", std::to_string(rank).c_str(), 1);
  setenv("HCCL_NRANKS", std::to_string(ranks).c_str(), 1);
  setenv("HCCL_SPARES", std::to_string(spares).c_str(), 1);
  if (address.empty()) {
    setenv("HCCL_LOCAL_NRANKS", std::to_string(ranks).c_str(), 1);
  } else {
    setenv("HCCL_COMM_ID", (address + ":29500").c_str(), 1);
  }
  hcclComm_t joined = nullptr;
  EXPECT_TRUE(Ok(hcclCommInitFromEnv(&joined)));
  if (joined != nullptr) MoveTo(joined);
  return joined != nullptr;
}

void Rank::Leave() {
  if (stream != nullptr) {
    EXPECT_TRUE(Ok(hcclStreamDestroy(std::exchange(stream, nullptr))));
  }
  EXPECT_TRUE(Ok(hcclCommDestroy(std::exchange(comm, nullptr))));
}

void Rank::MoveTo(hcclComm_t next) {
  EXPECT_TRUE(Ok(hcclCommDestroy(std::exchange(comm, next))));
  EXPECT_TRUE(Ok(hcclCommUserRank(comm, &number)));
  EXPECT_TRUE(Ok(hcclCommCount(comm, &size)));
}

void Rank::Recover() {
  hcclComm_t next = nullptr;
  hcclConfig_t default_timeout = HCCL_CONFIG_INITIALIZER;
  EXPECT_TRUE(Ok(hcclCommRecover(comm, &next, &default_timeout)));
  if (next == nullptr) _exit(1);
  MoveTo(next);
}

hcclResult_t Rank::TryRecover() {
  hcclComm_t next = nullptr;
  const hcclResult_t result = hcclCommRecover(comm, &next, nullptr);
  if (result == hcclSuccess) MoveTo(next);
  return result;
}

hcclResult_t Rank::Shrink(std::vector<int> excluded, int flags) {
  hcclComm_t next = nullptr;
  const hcclResult_t result = hcclCommShrink(
      comm, excluded.data(), static_cast<int>(excluded.size()), &next, nullptr, flags);
  if (result == hcclSuccess) MoveTo(next);
  return result;
}

std::vector<int> Rank::FailedRanks() const {
  std::vector<int> failed(size);
  int count = size;
  EXPECT_TRUE(Ok(hcclCommGetFailedRanks(comm, failed.data(), &count)));
  failed.resize(count);
  return failed;
}

hcclResult_t Rank::Finish(hcclResult_t submitted) const {
  return submitted == hcclSuccess && stream != nullptr ? hcclStreamSynchronize(stream) : submitted;
}

hcclResult_t Rank::Sum(size_t count) const {
  std::vector<int32_t> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(i) + number;
  const hcclResult_t result =
      Finish(hcclAllReduce(values.data(), values.data(), count, hcclInt32, hcclSum, comm, stream));
  if (result != hcclSuccess) return result;
  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i) {
    wrong += values[i] != static_cast<int32_t>(i) * size + size * (size - 1) / 2;
  }
  EXPECT_EQ(wrong, 0) << "success with wrong sums";
  return result;
}

hcclResult_t Rank::SumUntilError(size_t count) const {
  hcclResult_t result = hcclSuccess;
  while (result == hcclSuccess) result = Sum(count);
  return result;
}

hcclResult_t Rank::AwaitAsyncError() const {
  hcclResult_t error = hcclSuccess;
  Await([&] { return hcclCommGetAsyncError(comm, &error) != hcclSuccess || error != hcclSuccess; });
  return error;
}

void Rank::Barrier() {
  const int barrier = ++board_.slots[rank].barriers;
  for (int peer = 0; peer < ranks; ++peer) {
    Await([&] { return board_.slots[peer].barriers >= barrier; });
  }
}

void Rank::WillBlock() { board_.slots[rank].will_block = true; }

void Rank::AwaitBlocked(const std::vector<int>& peers) const {
  std::vector<pid_t> processes;
  for (const int peer : peers) {
    Await([&] { return board_.slots[peer].will_block || board_.slots[peer].ended; });
    processes.push_back(PidOf(peer));
  }
  Await([&] { return AreIdle(processes); });
}

void Rank::ArriveInOrder(const std::vector<int>& order) {
  AwaitBlocked({order.begin(), std::ranges::find(order, rank)});
  WillBlock();
}

pid_t Rank::PidOf(int peer) const {
  Await([&] { return board_.slots[peer].pid != 0; });
  return board_.slots[peer].pid;
}

void Rank::Die() {
  board_.slots[rank].meant_to_die = Failures() == inherited_failures;
  board_.slots[rank].barriers = Board::kEnded;
  raise(SIGKILL);
  std::abort();
}

void Rank::LeaveBarriers() { board_.slots[rank].barriers = Board::kEnded; }

void Rank::Freeze() {
  LeaveBarriers();
  raise(SIGSTOP);
}

bool Rank::FreezeTogether(const std::vector<int>& victims) {
  Barrier();
  if (std::count(victims.begin(), victims.end(), rank) > 0) {
    Freeze();
    return true;
  }
  for (const int victim : victims) Await([&] { return IsStopped(PidOf(victim)); });
  Barrier();
  return false;
}

void Rank::DieTogether(const std::vector<int>& victims) {
  FreezeTogether(victims);
  Kill(victims);
}

void Rank::Kill(const std::vector<int>& victims) {
  for (const int victim : victims) board_.slots[victim].meant_to_die = true;
  for (const int victim : victims) kill(PidOf(victim), SIGKILL);
}

void Rank::Thaw(const std::vector<int>& frozen) {
  for (const int each : frozen) board_.slots[each].barriers = Board::kEnded;
  Barrier();
  // Only once: a late signal would cancel the stop with which LeakSanitizer halts an exiting rank.
  for (const int each : frozen) {
    if (!board_.slots[each].thawed.exchange(true)) kill(PidOf(each), SIGCONT);
  }
}

void Rank::AwaitEndOf(int peer) const {
  Await([&] { return board_.slots[peer].ended.load(); });
}

void Jobs::Start(const Job& job, const std::function<void(Rank&)>& body) {
  WaitUntilRanksAtMost(std::max(0, ranks_side_by_side_ - std::max(job.ranks, job.nested_ranks)));
  void* memory =
      mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  Board& board = *new (memory) Board();
  const auto run = [&](int index) {
    SCOPED_TRACE(Named(index) + " of " + Describe(job));
    board.slots.at(index).pid = getpid();
    Rank rank(job, index, board);
    body(rank);
    rank.LeaveBarriers();
    board.slots[index].ended = true;
  };
  Running running = {job, &board, {}, std::chrono::steady_clock::now() + kHangGuard};
  for (int process = 0; process < (job.as_threads ? 1 : job.ranks); ++process) {
    const pid_t pid = Fork([&] {
      setpgid(0, 0);
      Configure(job.way);
      if (!job.as_threads) return run(process);
      std::vector<std::jthread> threads(job.ranks);
      for (int index = 0; index < job.ranks; ++index) threads[index] = std::jthread(run, index);
    });
    if (pid > 0) running.pids.push_back(pid);
  }
  running_.push_back(std::move(running));
}

// Returns false if the job is to go on.
bool Jobs::Conclude(const Running& running) {
  const bool ended = std::all_of(running.pids.begin(), running.pids.end(), HasEnded);
  if (!ended && std::chrono::steady_clock::now() < running.deadline) return false;
  SCOPED_TRACE(Describe(running.job));
  for (size_t i = 0; i < running.pids.size(); ++i) {
    EXPECT_TRUE(HasEnded(running.pids[i])) << "process " << i << " hangs";
  }
  for (size_t i = 0; i < running.pids.size(); ++i) {
    kill(running.pids[i], SIGKILL);
    kill(-running.pids[i], SIGKILL);
    const testing::AssertionResult clean = ExitsCleanly(running.pids[i]);
    if (ended && !running.board->slots[i].meant_to_die) {
      EXPECT_TRUE(clean) << "process " << i;
    }
  }
  munmap(running.board, sizeof(Board));
  return true;
}

void Jobs::WaitUntilRanksAtMost(int most) {
  Await([&] {
    running_.remove_if(Conclude);
    int ranks = 0;
    for (const Running& running : running_) {
      ranks += std::max(running.job.ranks, running.job.nested_ranks);
    }
    return ranks <= most;
  });
}

pid_t Fork(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t pid = fork();
  EXPECT_GE(pid, 0) << std::strerror(errno);
  if (pid != 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  inherited_failures = Failures();
  body();
  std::exit(Failures() == inherited_failures ? 0 : 1);
}

testing::AssertionResult ExitsCleanly(pid_t child) {
  int status = 0;
  if (child <= 0 || waitpid(child, &status, 0) != child) {
    return testing::AssertionFailure() << "there is no such child";
  }
  if (WIFSIGNALED(status)) return testing::AssertionFailure() << strsignal(WTERMSIG(status));
  return testing::AssertionResult(status == 0) << "exit status " << WEXITSTATUS(status);
}

testing::AssertionResult Ok(hcclResult_t result) { return Failed(result, hcclSuccess); }

testing::AssertionResult Failed(hcclResult_t result, hcclResult_t expected,
                                const std::vector<std::string>& phrases, hcclComm_t comm) {
  const std::string message = result != hcclSuccess ? hcclGetLastError(comm) : "";
  if (result != expected) {
    return testing::AssertionFailure() << "\"" << hcclGetErrorString(result) << "\" instead of \""
                                       << hcclGetErrorString(expected) << "\": " << message;
  }
  for (const std::string& phrase : phrases) {
    if (message.find(phrase) == std::string::npos) {
      return testing::AssertionFailure() << "\"" << phrase << "\" is not in: " << message;
    }
  }
  return testing::AssertionSuccess();
}

void Sleep(std::chrono::microseconds duration) { std::this_thread::sleep_for(duration); }

void Await(const std::function<bool()>& condition) {
  for (auto pause = 100us; !condition(); pause = std::min<decltype(pause)>(2 * pause, 4ms)) {
    Sleep(pause);
  }
}

}  // namespace hccl::failure
