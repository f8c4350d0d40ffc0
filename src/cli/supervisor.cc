// The command forks a supervisor, which forks the ranks. The supervisor exists so that someone is
// left to clean up when the command is killed, and it adopts the ranks' orphans. All stay in the
// caller's process group, so the terminal and job control work as usual.
#include "cli/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/running_clock.h"

namespace hccl {
namespace {

using Clock = RunningClock;

// Survivors notice a dead peer within this time, and can print their own errors.
constexpr std::chrono::milliseconds kGrace{1000};
constexpr std::chrono::milliseconds kTimeToTerminate{2000};
// Each round of SIGKILL may miss a process that was forked meanwhile.
constexpr std::chrono::milliseconds kTimeBetweenKills{20};

constexpr int kSignalStatusBase = 128;

int ExitStatusOf(int wait_status) {
  return WIFSIGNALED(wait_status) ? kSignalStatusBase + WTERMSIG(wait_status)
                                  : WEXITSTATUS(wait_status);
}

std::string DescribeSignal(int signal) {
  return absl::StrFormat("signal %d (%s)", signal, strsignal(signal));
}

std::string DescribeEnd(int wait_status) {
  return WIFSIGNALED(wait_status)
             ? "was killed by " + DescribeSignal(WTERMSIG(wait_status))
             : absl::StrFormat("exited with status %d", WEXITSTATUS(wait_status));
}

// It forks, and the child gets `signal` when its parent dies.
pid_t ForkTied(int signal) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0 && (prctl(PR_SET_PDEATHSIG, signal) != 0 || getppid() != parent)) _exit(1);
  return child;
}

std::vector<pid_t> Descendants() {
  std::multimap<pid_t, pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator it("/proc", error), end; it != end;
       it.increment(error)) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(it->path().filename().string(), &pid)) continue;
    // "pid (name) state parent ...", where the name may hold anything.
    std::string stat;
    std::getline(std::ifstream(it->path() / "stat"), stat, '\0');
    char state = 0;
    pid_t parent = 0;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    children.emplace(parent, pid);
  }
  std::vector<pid_t> family = {getpid()};
  for (size_t i = 0; i < family.size(); ++i) {
    while (auto child = children.extract(family[i])) family.push_back(child.mapped());
  }
  return {family.begin() + 1, family.end()};
}

sigset_t WatchedSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM}) sigaddset(&signals, signal);
  struct sigaction hangup {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // nohup ignores it.
  return signals;
}

// Signal number 0 means that the deadline has come, or should be looked at again.
siginfo_t NextSignal(const sigset_t& signals, std::optional<Clock::time_point> deadline) {
  timespec timeout{};
  if (deadline) {
    const std::chrono::nanoseconds left = Clock::SleepFor(*deadline);
    timeout = {left.count() / std::nano::den, left.count() % std::nano::den};
  }
  siginfo_t event{};
  return sigtimedwait(&signals, &event, deadline ? &timeout : nullptr) > 0 ? event : siginfo_t{};
}

class Supervisor {
 public:
  Supervisor(const sigset_t& watched, int workers, int tolerated)
      : watched_(watched),
        workers_(workers),
        may_drop_ranks_(tolerated > 0),
        tolerated_(tolerated) {}

  void Start(int ranks, absl::FunctionRef<int(int)> become, const sigset_t& original_mask) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (int rank = 0; rank < ranks; ++rank) {
      const pid_t pid = ForkTied(SIGKILL);
      if (pid == 0) {
        sigprocmask(SIG_SETMASK, &original_mask, nullptr);
        _exit(become(rank));
      }
      if (pid < 0) {
        const Status failure = SystemError("fork");
        return End(1, absl::StrFormat("cannot start rank %d: %s", rank, failure.message()), {});
      }
      ranks_.push_back(pid);
    }
  }

  // Returns the job's exit status once no descendant is left.
  int Wait() {
    while (true) {
      const siginfo_t event = NextSignal(watched_, deadline_ ? deadline_ : resume_at_);
      if (event.si_signo == SIGCHLD) {
        Reap(event.si_pid);  // If several have ended, the signal names the first.
      } else {
        StopOn(event);
      }
      if (!Reap(-1)) return status_;
      if (!deadline_ && RanksLeft() == 0) {
        deadline_ = Clock::now() + kGrace;  // Background processes get this long to end.
      }
      ResumeTheLast();
      if (deadline_ && Clock::now() >= *deadline_) Escalate();
    }
  }

 private:
  static constexpr pid_t kEnded = 0;

  ptrdiff_t RanksLeft() const {
    return std::ssize(ranks_) - std::count(ranks_.begin(), ranks_.end(), kEnded);
  }

  // A stopped rank that the others have dropped would never end. But it cannot be told from one
  // that has work left, so it is not killed. Once it runs, it either finds that it was dropped or
  // finishes.
  void ResumeTheLast() {
    const bool only_stopped_are_left =
        RanksLeft() == std::ssize(frozen_) && RanksLeft() < std::ssize(ranks_);
    if (deadline_ || !may_drop_ranks_ || !only_stopped_are_left) {
      return resume_at_.reset();
    }
    if (!resume_at_) resume_at_ = Clock::now() + kGrace;
    if (Clock::now() < *resume_at_) return;
    for (const pid_t pid : std::exchange(frozen_, {})) {
      absl::FPrintF(
          stderr,
          "hccl run: rank %d (pid %d) is stopped and the others have ended, so it is resumed\n",
          std::find(ranks_.begin(), ranks_.end(), pid) - ranks_.begin(), pid);
      kill(pid, SIGCONT);
    }
    resume_at_.reset();
  }

  // Only the first cause counts.
  void End(int status, const std::string& cause, Clock::duration grace) {
    if (deadline_) return;
    absl::FPrintF(stderr, "hccl run: %s\n", cause);
    status_ = status;
    deadline_ = Clock::now() + grace;
  }

  void StopOn(const siginfo_t& event) {
    if (event.si_signo == 0) return;
    // The terminal signals the ranks too, so they may be tidying up already.
    End(kSignalStatusBase + event.si_signo, "stopped by " + DescribeSignal(event.si_signo),
        event.si_code == SI_KERNEL ? kGrace : Clock::duration{});
  }

  // Collects child `which` (all, for -1) if it has ended. Returns whether it is still there.
  bool Reap(pid_t which) {
    int wait_status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(which, &wait_status, WNOHANG | WUNTRACED | WCONTINUED)) > 0) {
      const auto rank = std::find(ranks_.begin(), ranks_.end(), pid);
      if (rank == ranks_.end()) continue;
      frozen_.erase(pid);
      if (WIFSTOPPED(wait_status)) frozen_.insert(pid);
      if (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status)) continue;
      *rank = kEnded;
      if (ExitStatusOf(wait_status) == 0) continue;
      // A rank that died of Ctrl-C is not to blame, even if its death is noticed first.
      sigset_t stops = watched_;
      sigdelset(&stops, SIGCHLD);
      StopOn(NextSignal(stops, Clock::now()));
      const std::string loss = absl::StrFormat("rank %d (pid %d) %s", rank - ranks_.begin(), pid,
                                               DescribeEnd(wait_status));
      failed_workers_ += rank - ranks_.begin() < workers_ ? 1 : 0;
      if (tolerated_ > 0 && failed_workers_ < workers_ && !deadline_) {
        --tolerated_;
        absl::FPrintF(stderr, "hccl run: %s; the job goes on\n", loss);
      } else {
        End(ExitStatusOf(wait_status), loss, kGrace);
      }
    }
    return pid == 0;
  }

  void Escalate() {
    std::vector<pid_t> targets = ranks_;  // These are known even where /proc is missing.
    for (const pid_t pid : Descendants()) {
      if (std::count(ranks_.begin(), ranks_.end(), pid) == 0) targets.push_back(pid);
    }
    if (status_ == 0 && !terminated_) {
      absl::FPrintF(stderr,
                    "hccl run: ending the processes that the ranks left in the background\n");
    }
    for (const pid_t pid : targets) {
      if (pid != kEnded) kill(pid, terminated_ ? SIGKILL : SIGTERM);
    }
    deadline_ = Clock::now() + (terminated_ ? kTimeBetweenKills : kTimeToTerminate);
    terminated_ = true;
  }

  sigset_t watched_;
  const int workers_;  // The ranks that are not spares.
  const bool may_drop_ranks_;
  int failed_workers_ = 0;
  int tolerated_;  // How many more ranks may fail.
  std::vector<pid_t> ranks_;
  std::set<pid_t> frozen_;
  std::optional<Clock::time_point> resume_at_;
  int status_ = 0;
  // When to send the next, stronger signal, once the job is ending.
  std::optional<Clock::time_point> deadline_;
  bool terminated_ = false;
};

}  // namespace

StatusOr<int> Supervise(int ranks, int spares, int tolerated,
                        absl::FunctionRef<int(int rank)> become) {
  std::signal(SIGCHLD, SIG_DFL);  // If it came in ignored, exit statuses would be thrown away.
  const sigset_t watched = WatchedSignals();
  sigset_t blocked = watched;
  sigaddset(&blocked, SIGPIPE);  // A closed standard error must not stop the clean-up.
  sigset_t original_mask;
  sigprocmask(SIG_BLOCK, &blocked, &original_mask);

  const pid_t supervisor_pid = ForkTied(SIGTERM);
  if (supervisor_pid < 0) return SystemError("fork");
  if (supervisor_pid == 0) {
    Supervisor supervisor(watched, ranks - spares, tolerated);
    supervisor.Start(ranks, become, original_mask);
    _exit(supervisor.Wait());
  }

  int stopped_by = 0;
  int wait_status = 0;
  while (waitpid(supervisor_pid, &wait_status, WNOHANG) == 0) {
    const int signal = sigwaitinfo(&watched, nullptr);
    if (signal <= 0 || signal == SIGCHLD) continue;
    stopped_by = signal;
    kill(supervisor_pid, signal);
  }
  if (WIFSIGNALED(wait_status)) {
    return Error(hcclSystemError, "the ranks' supervisor %s", DescribeEnd(wait_status));
  }
  if (stopped_by != 0) {
    // A shell leaves a loop on Ctrl-C only if the command died of it.
    raise(stopped_by);
    sigprocmask(SIG_SETMASK, &original_mask, nullptr);
  }
  return ExitStatusOf(wait_status);
}

}  // namespace hccl
