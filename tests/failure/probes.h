// What a process can see of itself, and the surroundings that tests make for one.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "support/scratch_folder.h"

namespace hccl::failure {

std::set<int> Descriptors();
std::set<int> Threads();
int Mappings();
bool IsStopped(pid_t pid);
// Whether, at one moment, every thread of these processes slept or had ended. None of them then had
// a message to handle, however slow the host is.
bool AreIdle(const std::vector<pid_t>& processes);
// Links by their traces: a mapping of shared memory, or a TCP connection that has carried `bytes`.
int SharedSegments();
int BusyTcpSockets(uint64_t bytes);

struct Endpoint {
  sockaddr_storage address;
  socklen_t length;
};
// Where this process listens, but for the descriptors in `known`.
std::vector<Endpoint> Listeners(const std::set<int>& known);

// A loopback port that nobody else is given meanwhile, and on which the library can listen.
class ReservedPort {
 public:
  explicit ReservedPort(int family = AF_INET);
  ReservedPort(const ReservedPort&) = delete;
  ~ReservedPort();

  // 0 if loopback lacks the family.
  int number() const { return number_; }

 private:
  int socket_;
  int number_ = 0;
};

bool Shell(const std::string& command);
// Enters new namespaces of these kinds, as root of a new user namespace.
bool Unshare(int kinds);

// Network namespaces on one switch, each with an interface named "wire". The process that makes
// them must have no other thread.
class Hosts {
 public:
  static bool ArePossible();
  explicit Hosts(int count) { Make(count); }
  // They have no other interface, so the library is left to choose.
  void MoveInto(int host) const;
  static std::string AddressOf(int host) { return "10.77.0." + std::to_string(host + 1); }

  // From now on, packets from one host to the other vanish. These are for any thread.
  void CutOneWay(int from, int to) const;
  void Cut(int a, int b) const;
  void Mend() const;

 private:
  void Make(int count);
  void RunOn(int host, const std::string& command) const;

  int switch_ = -1;
  std::vector<int> hosts_;
};

struct TwoHosts : Hosts {
  TwoHosts() : Hosts(2) {}
};

// A file system of 64 KiB, seen only by this process and its children. The process that makes it
// must have no other thread.
class SmallDisk {
 public:
  static bool IsPossible();
  SmallDisk() { Mount(); }
  SmallDisk(const SmallDisk&) = delete;
  ~SmallDisk();

  const std::string& path() const { return folder_.path(); }
  void Fill() const;

 private:
  void Mount();

  test::ScratchFolder folder_;
};

}  // namespace hccl::failure
