// The system's libfabric: the conformance suite, and what it may not do to the process.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "transport/conformance.h"
#include "transport/ofi/scoped_variable.h"
#include "transport/ofi/transport.h"

namespace hccl::ofi {
namespace {

// libfabric reads these once. They keep it from the providers and interfaces that are not tested.
[[maybe_unused]] const bool kConfined = [] {
  setenv("FI_PROVIDER", "tcp,shm,verbs", 1);
  setenv("FI_TCP_IFACE", "lo", 1);
  // The default of 4,096 takes 64 MiB, and most of each test's time.
  setenv("FI_OFI_RXM_MSG_RX_SIZE", "128", 0);
  return true;
}();

// Set by scripts/check-libfabric, to a device that it may use.
std::string TestDevice() { return EnvironmentValue("HCCL_TEST_OFI_DEVICE").value_or(""); }

StatusOr<std::unique_ptr<Transport>> MakeOn(const std::string& provider, const LinkShape& shape) {
  Settings settings = DefaultSettings();
  settings.socket_ifname = "=lo";
  settings.ib_hca = "=" + TestDevice();
  HCCL_ASSIGN_OR_RETURN(const Library library, LoadLibrary());
  return OfiTransport::Make(library, shape, settings, {.provider = provider});
}

TransportUnderTest RealProvider(const std::string& name, const std::string& provider) {
  return {.name = name,
          .make = [provider](const LinkShape& shape, bool) { return MakeOn(provider, shape); },
          .socket = SocketKind::kIpv4,
          .slow = true,
          .missing = [name]() -> std::string {
            if (name == "verbs" && TestDevice().empty()) return "HCCL_TEST_OFI_DEVICE is not set";
            // It passes a message of over 4 KiB by an address that it has not set for such a peer.
            if (const StatusOr<Library> library = LoadLibrary();
                name == "shm" && library.ok() && library->version() >= FI_VERSION(2, 5)) {
              return "from libfabric 2.5 on, shm fails between endpoints of one process";
            }
            return "";
          }};
}

auto RealProviders() {
  return testing::Values(RealProvider("tcp", "tcp;ofi_rxm"), RealProvider("shm", "shm"),
                         RealProvider("verbs", "verbs;ofi_rxm"));
}

INSTANTIATE_TEST_SUITE_P(Provider, LinkConformance, RealProviders(), NameOfTransport);

class OnProvider : public LinkConformance {};

// Providers cut messages into pieces, and an abort leaves some half sent or half received.
TEST_P(OnProvider, SurvivesAnEndpointClosingAtAnyMoment) {
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
  for (int round = 0; round < 12; ++round) {
    ASSERT_OK(Connect());
    ASSERT_TRUE(Send(dialer.lane(2), 0, 8));
    ASSERT_TRUE(Receive(answerer.lane(2), 0, 8));
    const size_t size = std::array<size_t, 4>{100, 40000, 100000, kShape.slot_bytes}[round % 4];
    for (int i = 0; i < 2 * kShape.slots; ++i) {
      for (const End* end : {&dialer, &answerer}) {
        TrySend(end->lane(0), i, size);
        TrySend(end->lane(1), i, size);
        end->transport->Flush();
        if (random() % 8 == 0) end->transport->Poll();
      }
    }
    dialer.links.clear();
    dialer.transport.reset();
    int polls = random() % 2 == 0 ? 0 : 200;
    ASSERT_TRUE(
        answerer.PumpUntil([&] { return --polls < 0 && !answerer.links[0]->health().ok(); }));
    for (int i = 0; const Frame* frame = answerer.lane().Peek(); ++i) {
      ASSERT_TRUE(IsFrame(frame, i, size));
      answerer.lane().Release();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Provider, OnProvider, RealProviders(), NameOfTransport);

bool Blocks(const std::filesystem::path& thread, int signal) {
  std::ifstream status(thread / "status");
  std::string word;
  while (status >> word && word != "SigBlk:") continue;
  uint64_t mask = 0;
  status >> std::hex >> mask;
  return (mask >> (signal - 1) & 1) != 0;
}

// Exits with the number of faults.
[[noreturn]] void LoadAndCheckSignals() {
  const sighandler_t own = [](int) {};
  std::signal(SIGTERM, own);
  const auto handlers = [] {
    std::vector<sighandler_t> all;
    for (int signal = 1; signal < SIGSYS; ++signal) {
      struct sigaction action {};
      sigaction(signal, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  const std::vector<sighandler_t> before = handlers();
  int faults = 0;
  {
    const auto tcp = MakeOn("tcp;ofi_rxm", {});
    const auto shm = MakeOn("shm", {});
    faults += !tcp.ok() + !shm.ok() + (handlers() != before);
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
      const bool ours = thread.path().filename() == std::to_string(getpid());
      faults += Blocks(thread, SIGTERM) == ours;
    }
  }
  _exit(faults);
}

TEST(SystemLibfabric, InstallsNoHandlerAndItsThreadsTakeNoSignal) {
  // In a new process, since handlers come with the first use.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(LoadAndCheckSignals(), testing::ExitedWithCode(0), "");
}

TEST(SystemLibfabric, TcpKeepsNoSocketOfAHandshakeThatIsUnderWay) {
  auto transport = MakeOn("tcp;ofi_rxm", {});
  ASSERT_OK(transport.status());
  const std::string address = static_cast<OfiTransport&>(**transport).endpoint().address();
  const auto* listener = reinterpret_cast<const sockaddr*>(address.data());
  const Fd caller = Fd::Receive([&] { return socket(listener->sa_family, SOCK_STREAM, 0); });
  const auto sockets_there = [&] {
    int count = 0;
    for (int fd = 0; fd < 1024; ++fd) {
      std::string own(address.size(), '\0');
      auto length = static_cast<socklen_t>(own.size());
      count +=
          getsockname(fd, reinterpret_cast<sockaddr*>(own.data()), &length) == 0 && own == address;
    }
    return count;
  };
  ASSERT_EQ(connect(caller.get(), listener, address.size()), 0);
  ASSERT_TRUE(Eventually([&] { return sockets_there() == 2; }));
  transport->reset();
  EXPECT_EQ(sockets_there(), 0);
}

TEST(SystemLibfabric, TcpLeavesNoNetworkSocketToAProgramThatIsStarted) {
  const auto inheritable = [] {
    int count = 0;
    for (int fd = 0; fd < 1024; ++fd) {
      sockaddr_storage address{};
      socklen_t length = sizeof address;
      count += getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
               address.ss_family == AF_INET && fcntl(fd, F_GETFD) == 0;
    }
    return count;
  };
  const int before = inheritable();
  LinkPair pair;
  ASSERT_OK(pair.Create(RealProvider("tcp", "tcp;ofi_rxm"), {}));
  ASSERT_TRUE(pair.Send(pair.dialer.lane(), 0, 8));
  ASSERT_TRUE(pair.Receive(pair.answerer.lane(), 0, 8));
  EXPECT_TRUE(Eventually([&] {
    pair.PumpAWhile();
    return inheritable() == before;
  }));
}

TEST(SystemLibfabric, ShmFilesOfAKilledProcessAreRemoved) {
  const auto file_of = [](Transport& transport) {
    const std::string address = static_cast<OfiTransport&>(transport).endpoint().address();
    return "/dev/shm/" + std::string(address.c_str() + address.find("://") + 3);
  };
  const auto living = MakeOn("shm", {});
  ASSERT_OK(living.status());
  std::array<int, 2> report{};
  ASSERT_EQ(pipe(report.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    const auto doomed = MakeOn("shm", {});
    const std::string file = doomed.ok() ? file_of(**doomed) : "";
    if (std::filesystem::exists(file)) dprintf(report[1], "%s", file.c_str());
    raise(SIGKILL);
  }
  close(report[1]);
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  std::array<char, 256> abandoned{};
  ASSERT_GT(read(report[0], abandoned.data(), abandoned.size() - 1), 0);
  close(report[0]);
  ASSERT_OK(MakeOn("shm", {}).status());
  EXPECT_FALSE(std::filesystem::exists(abandoned.data()));
  EXPECT_TRUE(std::filesystem::exists(file_of(**living)));
}

TEST(SystemLibfabric, ItsSettingsAreInTheEnvironmentOnlyForAWhile) {
  const ProcessGuard guard;
  for (const bool provider_sets_one : {false, true, false}) {
    {
      const ScopedVariable variable(guard, "HCCL_TEST_SCOPED=1");
      if (provider_sets_one) setenv("HCCL_TEST_OTHER", "1", 1);
      EXPECT_EQ(EnvironmentValue("HCCL_TEST_SCOPED"), "1");
    }
    EXPECT_EQ(EnvironmentValue("HCCL_TEST_SCOPED"), std::nullopt);
    const ScopedVariable users_own(guard, "FI_TCP_IFACE=other");
    EXPECT_EQ(EnvironmentValue("FI_TCP_IFACE"), "lo");
  }
  EXPECT_EQ(EnvironmentValue("HCCL_TEST_OTHER"), "1");
  unsetenv("HCCL_TEST_OTHER");
}

// The status is 0 only if exit() has waited for a thread in libfabric, and keeps the next one out.
[[noreturn]] void ExitWhileAnotherThreadIsInLibfabric() {
  static std::atomic<int> stage{0};
  std::atexit([] {
    if (stage != 3) _exit(1);
    std::thread([] { _exit(MakeOn("tcp;ofi_rxm", {}).ok() ? 2 : 0); }).join();
  });
  std::thread([] {
    const ProcessGuard guard;
    stage = 1;
    // The main thread has called exit(), and now sleeps on the guard.
    Eventually([] {
      std::string stat;
      return stage == 2 && std::getline(std::ifstream("/proc/self/stat"), stat) &&
             stat.find(") S ") != std::string::npos;
    });
    stage = 3;
  }).detach();
  while (stage == 0) std::this_thread::yield();
  stage = 2;
  std::exit(3);
}

TEST(SystemLibfabric, IsNotFreedAtExitUnderAThreadThatSetsUp) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ExitWhileAnotherThreadIsInLibfabric(), testing::ExitedWithCode(0), "");
}

// This provider reads a peer's memory with no regard to keys.
TEST(SystemLibfabric, ShmDeliversNothingFromASenderThatHasClosed) {
  std::vector<std::byte> source(64 << 10);
  LinkPair pair;
  ASSERT_OK(pair.Create(RealProvider("shm", "shm"), {.slot_bytes = source.size()}));
  ASSERT_TRUE(pair.Send(pair.dialer.lane(), 0, 8));
  ASSERT_TRUE(pair.Receive(pair.answerer.lane(), 0, 8));
  ASSERT_OK(pair.dialer.transport->registry()->Register(1, source));
  ASSERT_TRUE(pair.dialer.zero_copy().PostSend(LabelOf(1), source));
  pair.dialer.transport->Flush();
  pair.dialer.links.clear();
  pair.PumpAWhile();
  EXPECT_EQ(pair.answerer.lane().Peek(), nullptr);
  EXPECT_EQ(ResultOf(pair.answerer.links[0]->health()), hcclRemoteError);
}

}  // namespace
}  // namespace hccl::ofi
