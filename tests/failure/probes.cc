#include "failure/probes.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "failure/jobs.h"

namespace hccl::failure {
namespace {

std::set<int> NumbersIn(const char* path) {
  std::set<int> numbers;
  DIR* folder = opendir(path);
  if (folder == nullptr) std::abort();
  while (const dirent* entry = readdir(folder)) {
    if (entry->d_name[0] != '.') numbers.insert(std::stoi(entry->d_name));
  }
  closedir(folder);
  return numbers;
}

int MappingsWith(const char* text) {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find(text) != std::string::npos;
  return count;
}

bool Write(const char* path, const std::string& text) {
  return (std::ofstream(path) << text << std::flush).good();
}

// A child of ThreadSanitizer cannot, since it has a second thread.
bool ChildCanUnshare(int kinds) {
  return ExitsCleanly(Fork([&] { _exit(Unshare(kinds) ? 0 : 1); }));
}

}  // namespace

std::set<int> Descriptors() {
  std::set<int> descriptors = NumbersIn("/proc/self/fd");
  // The listing has had one of its own.
  std::erase_if(descriptors, [](int fd) { return fcntl(fd, F_GETFD) < 0; });
  return descriptors;
}

std::set<int> Threads() { return NumbersIn("/proc/self/task"); }
int Mappings() { return MappingsWith(""); }
int SharedSegments() { return MappingsWith("memfd:hccl"); }

int BusyTcpSockets(uint64_t bytes) {
  int count = 0;
  for (const int fd : Descriptors()) {
    tcp_info info{};
    socklen_t length = sizeof(info);
    count += getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
             info.tcpi_bytes_received >= bytes;
  }
  return count;
}

std::vector<Endpoint> Listeners(const std::set<int>& known) {
  std::vector<Endpoint> listeners;
  for (const int fd : Descriptors()) {
    int listens = 0;
    socklen_t length = sizeof(listens);
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    Endpoint endpoint = {{}, sizeof(sockaddr_storage)};
    if (listens != 0 && !known.contains(fd) &&
        getsockname(fd, reinterpret_cast<sockaddr*>(&endpoint.address), &endpoint.length) == 0) {
      listeners.push_back(endpoint);
    }
  }
  return listeners;
}

// Sockets that both set SO_REUSEADDR may share a port as long as only one listens.
ReservedPort::ReservedPort(int family) : socket_(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  sockaddr_in6 ipv6 = {.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  const bool is_ipv4 = family == AF_INET;
  auto* address = is_ipv4 ? reinterpret_cast<sockaddr*>(&ipv4) : reinterpret_cast<sockaddr*>(&ipv6);
  socklen_t length = is_ipv4 ? sizeof(ipv4) : sizeof(ipv6);
  if (bind(socket_, address, length) != 0 || getsockname(socket_, address, &length) != 0) return;
  const int on = 1;
  setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  number_ = ntohs(is_ipv4 ? ipv4.sin_port : ipv6.sin6_port);
}

ReservedPort::~ReservedPort() { close(socket_); }

bool Shell(const std::string& command) {
  return std::system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()) == 0;
}

bool Unshare(int kinds) {
  const std::string user = std::to_string(geteuid());
  const std::string group = std::to_string(getegid());
  return unshare(CLONE_NEWUSER | kinds) == 0 && Write("/proc/self/setgroups", "deny") &&
         Write("/proc/self/uid_map", "0 " + user + " 1") &&
         Write("/proc/self/gid_map", "0 " + group + " 1");
}

bool IsStopped(pid_t pid) {
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), stat);
  return stat.find(") T ") != std::string::npos;
}

bool AreIdle(const std::vector<pid_t>& processes) {
  bool asleep = true;
  const auto context_switches = [&] {
    std::string counts;
    for (const pid_t process : processes) {
      std::error_code gone;
      std::filesystem::directory_iterator task("/proc/" + std::to_string(process) + "/task", gone);
      for (; task != std::filesystem::directory_iterator(); task.increment(gone)) {
        std::ifstream status(task->path() / "status");
        for (std::string line; std::getline(status, line);) {
          if (line.starts_with("State:")) asleep &= line[7] == 'S' || line[7] == 'Z';
          if (line.find("ctxt_switches") != std::string::npos) counts += line;
        }
      }
    }
    return counts;
  };
  // A thread that ran between the two readings is awake, or has switched once more.
  const std::string before = context_switches();
  return context_switches() == before && asleep;
}

bool Hosts::ArePossible() {
  return ChildCanUnshare(CLONE_NEWNET) &&
         Shell(
             "unshare -Urn sh -c 'ip link add name near type veth peer name far && "
             "ip link add name switch type bridge'");
}

void Hosts::Make(int count) {
  ASSERT_TRUE(Unshare(CLONE_NEWNET));
  switch_ = open("/proc/self/ns/net", O_RDONLY);
  ASSERT_TRUE(Shell("ip link add name switch up type bridge"));
  for (int host = 0; host < count; ++host) {
    ASSERT_EQ(unshare(CLONE_NEWNET), 0);
    hosts_.push_back(open("/proc/self/ns/net", O_RDONLY));
    const std::string port = "port" + std::to_string(host);
    ASSERT_TRUE(Shell("ip link add name wire type veth peer name " + port +
                      " netns /proc/self/fd/" + std::to_string(switch_) +
                      " && ip link set lo up && ip link set wire up && " + "ip address add " +
                      AddressOf(host) + "/24 dev wire"));
    ASSERT_EQ(setns(switch_, CLONE_NEWNET), 0);
    ASSERT_TRUE(Shell("ip link set " + port + " master switch up"));
  }
  // Interfaces and ports notice their carrier a moment later.
  Await([&] {
    return Shell("test $(ip -d link | grep -c 'state forwarding') = " + std::to_string(count));
  });
  for (const int host : hosts_) {
    ASSERT_EQ(setns(host, CLONE_NEWNET), 0);
    Await([] { return Shell("ip link show wire | grep -q 'state UP'"); });
  }
}

void Hosts::MoveInto(int host) const {
  ASSERT_EQ(setns(hosts_.at(host), CLONE_NEWNET), 0);
  unsetenv("HCCL_SOCKET_IFNAME");
}

// A network namespace belongs to a thread.
void Hosts::RunOn(int host, const std::string& command) const {
  std::thread([&] {
    ASSERT_EQ(setns(hosts_.at(host), CLONE_NEWNET), 0);
    EXPECT_TRUE(Shell(command));
  }).join();
}

// The packets go to a hardware address that nobody has, so the sender gets no error.
void Hosts::CutOneWay(int from, int to) const {
  RunOn(from, "ip neigh replace " + AddressOf(to) + " dev wire lladdr 2:0:0:0:0:1 nud permanent");
}

void Hosts::Cut(int a, int b) const {
  CutOneWay(a, b);
  CutOneWay(b, a);
}

void Hosts::Mend() const {
  for (int host = 0; host < std::ssize(hosts_); ++host)
    RunOn(host, "ip neigh flush dev wire nud all");
}

bool SmallDisk::IsPossible() {
  return ChildCanUnshare(CLONE_NEWNS) && Shell("unshare -Urm mount -t tmpfs none /tmp");
}

void SmallDisk::Mount() {
  ASSERT_TRUE(Unshare(CLONE_NEWNS));
  ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
  ASSERT_EQ(mount("none", path().c_str(), "tmpfs", 0, "size=64k"), 0);
}

SmallDisk::~SmallDisk() { umount2(path().c_str(), MNT_DETACH); }

void SmallDisk::Fill() const {
  EXPECT_FALSE(Write((path() + "/ballast").c_str(), std::string(128 << 10, 'x')));
}

}  // namespace hccl::failure
