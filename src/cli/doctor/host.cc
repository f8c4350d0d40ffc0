#include "cli/doctor/host.h"

#include <link.h>
#include <linux/capability.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/name_filter.h"
#include "base/parse.h"
#include "comm/record_folder.h"
#include "compiler/profile.h"
#include "control/interfaces.h"
#include "control/own_address.h"
#include "topology/network_config.h"
#include "transport/transports.h"

namespace hccl::doctor {
namespace {

constexpr int kLargestRdmaMtu = 4096;
constexpr int64_t kBytesInAMegabit = 125'000;

std::string FirstLineOf(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

std::vector<LocalInterface> AllInterfaces() {
  return AllowedInterfaces("", AF_UNSPEC).value_or(std::vector<LocalInterface>());
}

int64_t SoftLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return kUnlimited;
  return static_cast<int64_t>(limit.rlim_cur);
}

// The capability lifts the limit only in the first user namespace, which maps all users.
bool MayLockAnyAmount() {
  __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 &&
         FirstLineOf("/proc/self/uid_map").ends_with(std::to_string(UINT32_MAX));
}

void ReadVariables(Facts& facts, const Settings& settings, std::vector<std::string>& unusable) {
  const auto refuse = [&](const char* name, const Status& why) {
    if (why.ok()) return;
    facts.bad_settings.emplace_back(why.message());
    unusable.emplace_back(name);
  };
  std::set<std::string> known = {"HCCL_RANK", "HCCL_NRANKS", "HCCL_LOCAL_RANK", "HCCL_LOCAL_NRANKS",
                                 "HCCL_REPLACE"};
  for (const Setting& setting : SettingsTable()) {
    known.insert(setting.name);
    const SettingValue value = ValueOf(setting);
    if (setting.secret) continue;
    facts.settings[setting.name] = value.text;
    if (value.variable.empty()) continue;
    Settings trial;
    refuse(setting.name, WithContext(setting.parse(value.text, trial), value.variable));
  }
  refuse("HCCL_ALGO", ForcedAlgorithm(settings).status());
  refuse("HCCL_TOPOLOGY", ReadNetworkConfig(settings).status());
  refuse("HCCL_SOCKET_IFNAME", AllowedInterfaces(settings).status());
  // The test allreduce writes no traces or records, so their folders are checked here.
  for (const char* name : {"HCCL_TRACE", "HCCL_RECORDER"}) {
    const std::string& folder = facts.settings[name];
    if (!folder.empty()) refuse(name, RecordFolder::Open(name, folder).status());
  }
  if ((settings.transports & Bit(TransportKind::kOfi)) != 0) {
    refuse("HCCL_TRANSPORT",
           WithContext(DescribeOfiProvider(settings).status(), "HCCL_TRANSPORT asks for ofi"));
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (name.starts_with("HCCL_") && !known.contains(name)) facts.unknown_variables.push_back(name);
  }
}

Rail RdmaRail(const RdmaPort& port) {
  const std::string device = "/sys/class/infiniband/" + port.device;
  Rail rail = {.kind = TransportKind::kVerbs,
               .name = port.port > 0 ? absl::StrCat(port.device, ":", port.port) : port.device,
               .address = port.gid,
               .fault = port.fault,
               .firmware = FirstLineOf(device + "/fw_ver"),
               .speed = port.megabits * kBytesInAMegabit,
               .mtu = port.mtu,
               .gid_index = port.gid_index,
               .up = port.state.empty() || port.state == "active"};
  if (port.link_layer != "Ethernet") return rail;
  const auto gid_attribute = [&](const char* name) {
    return FirstLineOf(absl::StrFormat("%s/ports/%d/gid_attrs/%s/%d", device, port.port, name,
                                       std::max(port.gid_index, 0)));
  };
  rail.largest_mtu = kLargestRdmaMtu;
  rail.roce_version = gid_attribute("types").ends_with("v1") ? 1 : 2;
  rail.interface = gid_attribute("ndevs");
  for (const LocalInterface& each : AllInterfaces()) {
    if (each.address.Host() == port.gid) rail.subnet = each.Subnet();
  }
  return rail;
}

void ReadRails(Facts& facts, const Settings& settings) {
  const bool named = (settings.transports & Bit(TransportKind::kVerbs)) != 0;
  if (settings.Allows(TransportKind::kVerbs)) {
    facts.wants_rdma = named || !settings.ib_hca.empty();
    const StatusOr<std::vector<RdmaPort>> ports = ListRdmaPorts(settings);
    for (const RdmaPort& port : ports.value_or(std::vector<RdmaPort>())) {
      facts.rails.push_back(RdmaRail(port));
    }
    if (facts.rails.empty()) {
      facts.no_rdma = ports.ok() ? settings.VariableOf("HCCL_IB_HCA") + " allows none"
                                 : std::string(ports.status().message());
    }
  }
  // A list that starts with ^ only excludes interfaces, so it names no rail.
  const bool listed = !settings.socket_ifname.empty() && !settings.socket_ifname.starts_with("^");
  const std::vector<std::string> for_tiers =
      absl::StrSplit(settings.tier_nics, absl::ByAnyChar("=;, "));
  struct if_nameindex* all = if_nameindex();
  if (all == nullptr) return;
  for (const struct if_nameindex* each = all; each->if_name != nullptr; ++each) {
    // Loopback is a rail only if the job turns out to use it.
    if (absl::string_view(each->if_name) == "lo") continue;
    if ((listed && FilterAdmits(settings.socket_ifname, each->if_name)) ||
        std::count(for_tiers.begin(), for_tiers.end(), each->if_name) > 0) {
      facts.rails.push_back(TcpRail(each->if_name));
    }
  }
  if_freenameindex(all);
}

// A library's file is named for its version, as in libibverbs.so.1.14.44.0.
void ReadLibraryVersions(Facts& facts) {
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* into) {
    std::error_code error;
    const std::string file = std::filesystem::canonical(library->dlpi_name, error).filename();
    for (const std::string name : {"libibverbs", "libfabric"}) {
      if (!file.starts_with(name + ".so.")) continue;
      static_cast<Facts*>(into)->versions[name] = file.substr(name.size() + 4);
    }
    return 0;
  };
  dl_iterate_phdr(visit, &facts);
}

}  // namespace

Facts ReadHostFacts(std::vector<std::string>& unusable) {
  utsname system{};
  uname(&system);
  Facts facts = {.host = system.nodename,
                 .host_key = HostKey({}),
                 .memlock = MayLockAnyAmount() ? kUnlimited : SoftLimit(RLIMIT_MEMLOCK),
                 .descriptors = SoftLimit(RLIMIT_NOFILE)};
  int version = 0;
  hcclGetVersion(&version);
  facts.versions = {
      {"hccl", absl::StrFormat("%d.%d.%d", version / 10000, version / 100 % 100, version % 100)},
      {"Linux", system.release}};
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();  // ReadVariables reports each bad value.
  ReadVariables(facts, settings, unusable);
  facts.inherited_from = settings.inherited_from;
  facts.socket_streams = settings.socket_streams;
  ReadRails(facts, settings);
  if (settings.Allows(TransportKind::kOfi)) {
    const StatusOr<std::string> provider = DescribeOfiProvider(settings);
    if (provider.ok()) facts.ofi_provider = *provider;
  }
  ReadLibraryVersions(facts);
  return facts;
}

// The library's choice depends on the launcher and the routes, so it is read from the library's
// listening socket.
std::string InterfaceInUse() {
  const std::vector<LocalInterface> interfaces = AllInterfaces();
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    const auto fd =
        static_cast<int>(ParseInteger(entry.path().filename().native(), 0, INT32_MAX).value_or(-1));
    int listens = 0;
    socklen_t length = sizeof(listens);
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    int family = AF_UNIX;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &length);
    if (listens == 0 || (family != AF_INET && family != AF_INET6)) continue;
    const Address address = Address::OfSocket(fd).value_or(Address());
    for (const LocalInterface& each : interfaces) {
      if (each.address.ip() == address.ip()) return each.name;
    }
  }
  return "";
}

std::string LikeliestInterface() {
  const StatusOr<std::vector<LocalInterface>> all =
      AllowedInterfaces(ReadSettings().value_or(Settings()).socket_ifname, AF_UNSPEC);
  return all.ok() ? all->front().name : "";
}

// The kernel is asked, since sysfs may show another network namespace.
Rail TcpRail(const std::string& interface) {
  Rail rail = {.name = interface, .interface = interface};
  const Fd asker = Fd::Receive([] { return socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  ifreq request{};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  rail.up =
      ioctl(asker.get(), SIOCGIFFLAGS, &request) == 0 && (request.ifr_flags & IFF_RUNNING) != 0;
  if (ioctl(asker.get(), SIOCGIFMTU, &request) == 0) rail.mtu = request.ifr_mtu;
  ethtool_cmd link = {.cmd = ETHTOOL_GSET};
  request.ifr_data = reinterpret_cast<char*>(&link);
  if (ioctl(asker.get(), SIOCETHTOOL, &request) == 0) {
    rail.speed = std::max(static_cast<int32_t>(ethtool_cmd_speed(&link)), 0) * kBytesInAMegabit;
  }
  Settings settings;
  ReadSettingsInto(settings).IgnoreError();
  const auto addresses = AllowedInterfaces("=" + interface, settings.socket_family);
  if (addresses.ok()) {
    rail.address = addresses->front().address.Host();
    rail.subnet = addresses->front().Subnet();
  } else {
    rail.fault = "has no address";
  }
  return rail;
}

}  // namespace hccl::doctor
