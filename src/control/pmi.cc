#include "control/pmi.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/parse.h"
#include "base/process.h"
#include "base/running_clock.h"
#include "control/connection.h"

namespace hccl {
namespace pmi {
namespace {

using std::chrono::milliseconds;

// Every server takes values of this length. A longer one is put in pieces.
constexpr size_t kPieceLength = 240;
constexpr size_t kLongestLine = 1 << 16;
constexpr milliseconds kFinalizeDeadline{2000};

// A reply, such as "cmd=get_result rc=0 value=x".
using Fields = std::map<std::string, std::string>;

// Some replies leave out the return code when it is 0.
bool Succeeded(const Fields& reply) { return !reply.contains("rc") || reply.at("rc") == "0"; }

Fd Duplicate(int fd) {
  return Fd::Receive([&] { return fcntl(fd, F_DUPFD_CLOEXEC, 0); });
}

// Launchers pass one end of a socket pair, so neither end has a name.
bool IsSocketPair(int fd) {
  return std::ranges::all_of(std::array{getsockname, getpeername}, [&](auto* get_name) {
    sockaddr name{};
    socklen_t length = sizeof(name);
    return get_name(fd, &name, &length) == 0 && name.sa_family == AF_UNIX &&
           length == sizeof(name.sa_family);
  });
}

int InheritedDescriptor() {
  return static_cast<int>(
      ParseInteger(EnvironmentValue("PMI_FD").value_or(""), 0, INT32_MAX).value_or(-1));
}

// Hydra answers a rank only on its latest connection, so one that MPI has made must be shared.
Fd SocketOfMpi(const std::vector<Address>& server, uint16_t port) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    const auto fd =
        static_cast<int>(ParseInteger(entry.path().filename().native(), 0, INT32_MAX).value_or(-1));
    int family = 0;
    socklen_t length = sizeof(family);
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &length);
    if (family != AF_INET && family != AF_INET6) continue;
    const Address peer = Address::OfPeer(fd).value_or(Address());
    if (peer.port() == port &&
        std::ranges::any_of(server, [&](const Address& each) { return each.ip() == peer.ip(); })) {
      return Duplicate(fd);
    }
  }
  return {};
}

bool MpiHasStarted() {
  auto* initialized = reinterpret_cast<int (*)(int*)>(dlsym(RTLD_DEFAULT, "MPI_Initialized"));
  int started = 0;
  return initialized != nullptr && initialized(&started) == 0 && started != 0;
}

class Client final : public KeyValueStore {
 public:
  Status Connect(bool by_port, milliseconds timeout) {
    timeout_ = timeout;
    const char* variable = by_port ? "PMI_PORT" : "PMI_FD";
    const std::optional<std::string> place = EnvironmentValue(variable);
    if (!place) return Error(hcclSystemError, "%s is not set", variable);
    if (by_port) {
      HCCL_RETURN_IF_ERROR(WithContext(ConnectToPort(*place), variable));
    } else {
      if (!ProcessBehindPmiFd()) {
        return Error(hcclSystemError, "PMI_FD=%s is not a socket to the launcher", *place);
      }
      socket_ = Duplicate(InheritedDescriptor());
      HCCL_RETURN_IF_ERROR(SetPlace(EnvironmentValue("PMI_RANK").value_or(""),
                                    EnvironmentValue("PMI_SIZE").value_or("")));
    }
    HCCL_ASSIGN_OR_RETURN(Fields reply,
                          Ask("init pmi_version=1 pmi_subversion=1", "response_to_init"));
    if (!Succeeded(reply)) return Error(hcclSystemError, "the launcher refuses version 1 of PMI");
    initialized_ = true;
    HCCL_ASSIGN_OR_RETURN(reply, Ask("get_my_kvsname", "my_kvsname"));
    store_name_ = reply["kvsname"];
    return OkStatus();
  }

  // On a shared connection this is left to MPI_Finalize, which may be yet to come.
  void Finalize() {
    if (!initialized_ || (shared_ && MpiHasStarted())) return;
    timeout_ = kFinalizeDeadline;
    Ask("finalize", "finalize_ack").IgnoreError();
  }

  // MPI may yet start, and Hydra would have closed PMI_FD.
  void Release() override {}

  std::string FileForLaterPrograms() const override { return ""; }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  Status Exchange(const std::string& value, milliseconds timeout) override {
    timeout_ = timeout;
    // A key can be put only once, and the ranks may have run other programs before this one.
    for (;; ++program_) {
      HCCL_ASSIGN_OR_RETURN(const Fields earlier, Get(rank_, 0));
      if (!Succeeded(earlier)) break;
    }
    const std::string text = absl::WebSafeBase64Escape(value) + ".";
    for (size_t piece = 0; piece * kPieceLength < text.size(); ++piece) {
      HCCL_ASSIGN_OR_RETURN(const Fields reply,
                            Ask(absl::StrCat("put ", KeyOf(rank_, piece), " value=",
                                             text.substr(piece * kPieceLength, kPieceLength)),
                                "put_result"));
      if (!Succeeded(reply))
        return Error(hcclSystemError, "the launcher's PMI store refuses a key");
    }
    return Ask("barrier_in", "barrier_out").status();
  }

  StatusOr<std::string> Read(int rank) override {
    std::string text;
    for (size_t piece = 0; !text.ends_with("."); ++piece) {
      HCCL_ASSIGN_OR_RETURN(Fields reply, Get(rank, piece));
      if (!Succeeded(reply) || reply["value"].empty()) {
        return Error(hcclInvalidUsage, "rank %d did not call hcclCommInitFromEnv with the others",
                     rank);
      }
      text += reply["value"];
    }
    std::string value;
    absl::WebSafeBase64Unescape(absl::StripSuffix(text, "."), &value);
    return value;
  }

 private:
  Status SetPlace(const std::string& rank, const std::string& ranks) {
    ranks_ = static_cast<int>(ParseInteger(ranks, 1, INT32_MAX).value_or(0));
    rank_ = static_cast<int>(ParseInteger(rank, 0, ranks_ - 1).value_or(-1));
    if (rank_ >= 0) return OkStatus();
    return Error(hcclInvalidArgument, "PMI gives the rank as \"%s\" of \"%s\"", rank, ranks);
  }

  Status ConnectToPort(const std::string& place) {
    HCCL_ASSIGN_OR_RETURN(const HostAndPort server, SplitHostAndPort(place));
    HCCL_ASSIGN_OR_RETURN(const std::vector<Address> addresses,
                          Address::OfHost(server.host, AF_UNSPEC));
    const std::string greeting = "initack pmiid=" + EnvironmentValue("PMI_ID").value_or("");
    socket_ = SocketOfMpi(addresses, server.port);
    Status status = Ask(greeting, "initack").status();
    for (size_t i = 0; i < addresses.size() && !status.ok(); ++i) {
      const Address address = addresses[i].WithPort(server.port);
      HCCL_ASSIGN_OR_RETURN(socket_, OpenSocket(address.family()));
      shared_ = false;
      status = connect(socket_.get(), address.get(), address.length()) == 0 || errno == EINPROGRESS
                   ? Ask(greeting, "initack").status()
                   : SystemError("cannot call the launcher");
    }
    HCCL_RETURN_IF_ERROR(status);
    Fields given;
    for (int line = 0; line < 3; ++line) {  // The size, the rank and a debugging flag.
      HCCL_ASSIGN_OR_RETURN(Fields more, Receive("set"));
      given.merge(more);
    }
    return SetPlace(given["rank"], given["size"]);
  }

  std::string KeyOf(int rank, size_t piece) const {
    return FormatText("kvsname=%s key=hccl-%d-%d-%d", store_name_, program_, rank, piece);
  }

  StatusOr<Fields> Get(int rank, size_t piece) {
    return Ask("get " + KeyOf(rank, piece), "get_result");
  }

  StatusOr<Fields> Ask(const std::string& command, const char* reply) {
    const std::string line = "cmd=" + command + "\n";
    for (size_t done = 0; done < line.size();) {
      const ssize_t sent =
          send(socket_.get(), &line[done], line.size() - done, MSG_NOSIGNAL | MSG_DONTWAIT);
      HCCL_RETURN_IF_ERROR(sent > 0 ? OkStatus() : Await(POLLOUT, sent));
      done += std::max<ssize_t>(sent, 0);
    }
    return Receive(reply);
  }

  // It reads byte by byte, since what follows the line may be meant for MPI.
  StatusOr<Fields> Receive(const char* expected) {
    std::string line;
    while (!line.ends_with("\n") && line.size() < kLongestLine) {
      char byte = 0;
      const ssize_t got = recv(socket_.get(), &byte, 1, MSG_DONTWAIT);
      HCCL_RETURN_IF_ERROR(got > 0 ? OkStatus() : Await(POLLIN, got));
      if (got > 0) line += byte;
    }
    Fields fields;
    for (const absl::string_view field :
         absl::StrSplit(line, absl::ByAnyChar(" \n"), absl::SkipEmpty())) {
      fields.insert(absl::StrSplit(field, absl::MaxSplits('=', 1)));
    }
    if (fields["cmd"] == expected) return fields;
    return Error(hcclSystemError, "the launcher answered PMI's \"%s\" in place of \"%s\"",
                 fields["cmd"], expected);
  }

  // After a call that gave `result`, waits until it is worth making again.
  Status Await(int16_t event, ssize_t result) {
    if (result == 0 || errno == EPIPE || errno == ECONNRESET) {
      return Error(hcclSystemError,
                   "the launcher has closed its PMI connection, as it does after MPI_Finalize or "
                   "an earlier program");
    }
    if (errno != EAGAIN && errno != EINTR) return SystemError("cannot talk to the launcher");
    const RunningClock::time_point deadline = RunningClock::now() + timeout_;
    pollfd ready = {.fd = socket_.get(), .events = event};
    while (RunningClock::now() < deadline) {
      const auto sleep = std::chrono::ceil<milliseconds>(RunningClock::SleepFor(deadline));
      if (poll(&ready, 1, static_cast<int>(sleep.count())) > 0) return OkStatus();
    }
    return Error(hcclTimeout, "the launcher did not answer in time (HCCL_TIMEOUT)");
  }

  Fd socket_;
  milliseconds timeout_{};
  bool shared_ = true;  // Whether an MPI library in this process would use the same connection.
  bool initialized_ = false;
  int rank_ = 0;
  int ranks_ = 0;
  int program_ = 0;  // How many programs have used the store before.
  std::string store_name_;
};

struct Once {
  std::once_flag flag;
  Client client;
  Status status;
};

}  // namespace
}  // namespace pmi

// A wrapper may have closed the descriptor, and this process may then have reused its number.
std::optional<pid_t> ProcessBehindPmiFd() {
  const int fd = pmi::InheritedDescriptor();
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (!pmi::IsSocketPair(fd) || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
      peer.pid == getpid()) {
    return std::nullopt;
  }
  return peer.pid;
}

StatusOr<KeyValueStore*> ConnectToPmi(bool by_port, std::chrono::milliseconds timeout) {
  pmi::Once& once = PerProcess<pmi::Once>();
  std::call_once(once.flag, [&] {
    once.status = once.client.Connect(by_port, timeout);
    std::atexit([] { PerProcess<pmi::Once>().client.Finalize(); });
  });
  HCCL_RETURN_IF_ERROR(once.status);
  return &once.client;
}

}  // namespace hccl
