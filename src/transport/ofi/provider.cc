#include "transport/ofi/provider.h"

#include <glob.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/name_filter.h"
#include "transport/ofi/scoped_variable.h"

namespace hccl::ofi {
namespace {

constexpr uint32_t kOldestVersion = FI_VERSION(1, 11);
// Providers take the API version for the size of the caller's structures, so it should not be later
// than the header's. But before 1.18 efa emulates reads on its first two generations of device, and
// the structures that hccl passes are the same from 1.11 to 1.18.
constexpr uint32_t kNewestVersion =
    std::max(FI_VERSION(1, 18), FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
// An endpoint costs memory, and a share of every poll. Four of EFA's slowest NICs make 400 Gb/s.
constexpr int kMostNicsOfShare = 4;

bool AnyPathMatches(const std::string& pattern) {
  glob_t found{};
  const bool any = glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

// What the transport needs, and every mode that it can honour.
Info MakeHints(const Library& library, const std::string& provider) {
  Info hints(library.dupinfo(nullptr), library.freeinfo);
  if (hints == nullptr) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  if (!provider.empty()) hints->fabric_attr->prov_name = strdup(provider.c_str());
  return hints;
}

// The one under any layers: "tcp" of "tcp;ofi_rxm".
absl::string_view CoreOf(const fi_info& info) {
  const absl::string_view name = info.fabric_attr->prov_name;
  return name.substr(0, name.find(';'));
}

const sockaddr_in6* Ipv6AddressOf(const fi_info& info) {
  return info.addr_format == FI_SOCKADDR_IN6 ? static_cast<const sockaddr_in6*>(info.src_addr)
                                             : nullptr;
}

std::string DeviceOf(const fi_info& info) {
  return std::string(absl::StripSuffix(absl::StripSuffix(info.domain_attr->name, "-rdm"), "-xrc"));
}

// Returns why the entry cannot be used, or an empty string if it can.
std::string RejectionReason(const fi_info& info, const Settings& settings,
                            const ProviderFilter& filter) {
  // This provider sends at most one packet, although it reports RMA's larger limit. The "efa"
  // provider serves the same device.
  if (info.fabric_attr->name != nullptr && std::strcmp(info.fabric_attr->name, "efa-direct") == 0) {
    return "the fabric efa-direct cannot carry a frame";
  }
  if (CoreOf(info) == "shm") return filter.other_hosts ? "it cannot reach other hosts" : "";
  // These drive the same NICs as the verbs transport.
  if (const std::string& ban = settings.forbidden_by[static_cast<size_t>(TransportKind::kVerbs)];
      !ban.empty() && FilterAdmits("=verbs,mlx,ucx,psm3", CoreOf(info))) {
    return ban + " forbids it";
  }
  const auto left_out_by = [&](const char* name) {
    return settings.VariableOf(name) + " leaves it out";
  };
  const std::string domain = DeviceOf(info);
  if (!UsesSockets(info)) {
    return FilterAdmits(settings.ib_hca, domain, 1) ? "" : left_out_by("HCCL_IB_HCA");
  }
  if (!FilterAdmits(settings.socket_ifname, domain)) return left_out_by("HCCL_SOCKET_IFNAME");
  const sockaddr_in6* ipv6 = Ipv6AddressOf(info);
  if (settings.socket_family == (ipv6 != nullptr ? AF_INET : AF_INET6)) {
    return left_out_by("HCCL_SOCKET_FAMILY");
  }
  return ipv6 != nullptr && IN6_IS_ADDR_LINKLOCAL(&ipv6->sin6_addr) ? "it is link-local" : "";
}

// Among one provider's entries, lower is better.
int PenaltyOf(const fi_info& info) {
  const char* domain = info.domain_attr->name;
  return (FilterAdmits("docker,virbr,br-,veth", domain) ? 4 : 0) +
         (FilterAdmits("=lo", domain) ? 2 : 0) + (Ipv6AddressOf(info) != nullptr ? 1 : 0);
}

// Returns 0 if the provider does not say.
size_t SpeedOf(const fi_info* info) {
  return info->nic != nullptr && info->nic->link_attr != nullptr ? info->nic->link_attr->speed : 0;
}

using Entries = std::vector<const fi_info*>;

template <typename Cost>
void KeepLowest(Entries& entries, const Cost& cost) {
  const auto lowest = cost(std::ranges::min(entries, {}, cost));
  std::erase_if(entries, [&](const fi_info* info) { return cost(info) != lowest; });
}

// Returns the best entry of each NIC that can stand beside the best of all, which comes first.
Entries OneForEachNic(Entries usable) {
  std::ranges::stable_sort(usable, {}, [](const fi_info* info) { return PenaltyOf(*info); });
  Entries nics = {usable.front()};
  for (const fi_info* info : usable) {
    const auto is_same = [&](const fi_info* other) { return DeviceOf(*other) == DeviceOf(*info); };
    if (info->addr_format == nics[0]->addr_format && DeviceOf(*info) != "lo" &&
        std::ranges::none_of(nics, is_same)) {
      nics.push_back(info);
    }
  }
  return nics;
}

// Returns the NICs that serve a link for which no tier names any. `names` is the user's filter.
Entries ShareOf(Entries nics, const std::string& names, const RailPlan& plan) {
  const fi_info& best = *nics.front();
  const bool is_named = !names.empty() && names.front() != '^';
  if (is_named && (names.front() == '=' || UsesSockets(best)) && nics.size() <= rails::kMostRails) {
    return nics;
  }
  KeepLowest(nics, [](const fi_info* info) { return PenaltyOf(*info); });
  // A NIC of unknown speed may be the fastest, since libfabric gives 0 for rates that are new to
  // it.
  if (std::ranges::all_of(nics, SpeedOf)) {
    KeepLowest(nics, [](const fi_info* info) { return -static_cast<int64_t>(SpeedOf(info)); });
  }
  // Other providers' domains may be bridges, tunnels, or aliases of one another.
  if (!is_named && !FilterAdmits("=efa,cxi,verbs", CoreOf(best))) return {nics.front()};
  Entries near = nics;
  if (plan.distance) {
    KeepLowest(near,
               [&](const fi_info* info) { return std::max(plan.distance(DeviceOf(*info)), 0); });
  }
  // With other providers, two NICs may be on separate networks, so ranks do not take turns.
  const bool all_meet = FilterAdmits("=efa,cxi", CoreOf(best));
  const int count = static_cast<int>(near.size());
  const int shares = all_meet ? (count + kMostNicsOfShare - 1) / kMostNicsOfShare : 1;
  // Where ranks are bound to two sockets by turns, those of one socket are all even or all odd. So
  // with an even number of shares, each round starts one further on.
  const int turn = (plan.local_rank + (shares % 2 == 0 ? plan.local_rank / shares : 0)) % shares;
  Entries share(near.begin() + turn * count / shares, near.begin() + (turn + 1) * count / shares);
  // A lone NIC gets a standby. So do NICs that may meet none of a peer's: every rank has the first.
  for (const fi_info* info : nics) {
    const bool is_wanted = share.size() == 1 || (!all_meet && info == nics.front());
    if (is_wanted && std::ranges::count(share, info) == 0) share.push_back(info);
  }
  return share;
}

ChosenNic Prepare(const Library& library, const Settings& settings, const fi_info& entry) {
  Info info(library.dupinfo(&entry), library.freeinfo);
  if (info == nullptr) throw std::bad_alloc();
  // This gives ofi_rxm a thread that accepts connections, and does nothing else. Without it, the
  // first frame to a rank that is computing waits for several of that rank's rare polls.
  if (info->ep_attr->protocol == FI_PROTO_RXM) info->domain_attr->data_progress = FI_PROGRESS_AUTO;
  // Peers on this host use hccl's own shared memory, so efa need not start and poll its shm. It
  // would still reach them through the NIC. The hints cannot ask for this, because tcp would then
  // leave out the loopback interface, and opx could not reach this host.
  if (CoreOf(entry) == "efa" && settings.Allows(TransportKind::kShm)) {
    info->caps = (info->caps | FI_REMOTE_COMM) & ~FI_LOCAL_COMM;
  }
  rails::Nic nic = {.device = DeviceOf(entry),
                    .megabits = static_cast<int64_t>(SpeedOf(&entry) / 1'000'000)};
  if (!UsesSockets(entry)) nic.port = 1;
  if (entry.addr_format == FI_SOCKADDR_IN || entry.addr_format == FI_SOCKADDR_IN6) {
    nic.address = IpAddressOf(static_cast<const sockaddr*>(entry.src_addr)).value_or(IpAddress());
  }
  return {std::move(info), nic};
}

Status NoProvider(const ProviderFilter& filter, const std::string& why) {
  std::string limits = filter.provider.empty() ? "" : " of " + filter.provider;
  if (const std::optional<std::string> named = EnvironmentValue("FI_PROVIDER")) {
    AppendText(&limits, " with FI_PROVIDER=%s", *named);
  }
  return Error(hcclSystemError, "libfabric has no usable provider%s: %s", limits, why);
}

}  // namespace

StatusOr<ProviderFilter> RequestedProviders(const Settings& settings, const std::string& sysfs) {
  if ((settings.transports & Bit(TransportKind::kOfi)) != 0) return ProviderFilter{};
  // An exclusion list is not a request for libfabric.
  const std::optional<std::string> named = EnvironmentValue("FI_PROVIDER");
  if (named && !absl::StartsWith(*named, "^")) return ProviderFilter{.other_hosts = true};
  if (AnyPathMatches(sysfs + "/bus/pci/drivers/efa/*:*")) return ProviderFilter{"efa", true};
  if (AnyPathMatches(sysfs + "/class/cxi/cxi*")) return ProviderFilter{"cxi", true};
  return Error(hcclSystemError,
               "this host has no EFA or Slingshot NIC, and neither HCCL_TRANSPORT nor FI_PROVIDER "
               "asks for libfabric");
}

StatusOr<std::vector<ChosenNic>> ChooseNics(const Library& library, const Settings& settings,
                                            const ProviderFilter& filter, const RailPlan& plan) {
  const uint32_t loaded = library.version();
  if (loaded < kOldestVersion) {
    return Error(hcclSystemError, "libfabric is version %d.%d, and hccl needs %d.%d or later",
                 FI_MAJOR(loaded), FI_MINOR(loaded), FI_MAJOR(kOldestVersion),
                 FI_MINOR(kOldestVersion));
  }
  const ProcessGuard guard;
  HCCL_RETURN_IF_ERROR(guard.CheckNotExiting());
  // On a kernel without fork support for pinned pages, efa aborts a process that forks, unless fork
  // safety was turned on at its start. It does not allow that together with huge pages.
  std::optional<ScopedVariable> fork_safe;
  static bool started = false;
  if (!std::exchange(started, true) && !EnvironmentValue("FI_EFA_USE_HUGE_PAGE") &&
      !EnvironmentValue("RDMAV_HUGEPAGES_SAFE")) {
    fork_safe.emplace(guard, "FI_EFA_FORK_SAFE=1");
  }
  fi_info* first = nullptr;
  const int result = library.getinfo(std::min(loaded, kNewestVersion), nullptr, nullptr, 0,
                                     MakeHints(library, filter.provider).get(), &first);
  if (result == -FI_ENODATA) {
    return NoProvider(filter,
                      "none offers reliable messages and RMA here (see `fi_info -t FI_EP_RDM`)");
  }
  HCCL_RETURN_IF_ERROR(Check(library, "fi_getinfo", result));
  const Info all(first, library.freeinfo);

  // libfabric lists its best provider first.
  Entries usable;
  std::string refusal;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    if (const std::string reason = RejectionReason(*info, settings, filter); !reason.empty()) {
      refusal = FormatText("it offers %s, but %s", Describe(*info), reason);
    } else if (usable.empty() ||
               std::strcmp(info->fabric_attr->prov_name, usable[0]->fabric_attr->prov_name) == 0) {
      usable.push_back(info);
    }
  }
  if (usable.empty()) return NoProvider(filter, refusal);

  const Entries nics = OneForEachNic(usable);
  const Entries share =
      ShareOf(nics, UsesSockets(*nics[0]) ? settings.socket_ifname : settings.ib_hca, plan);
  // The tiers' own names stay in this list, where they match no NIC.
  const std::string of_tiers =
      "=" + absl::StrReplaceAll(settings.tier_nics, {{"=", ","}, {";", ","}, {" ", ","}});
  std::vector<ChosenNic> chosen;
  for (const fi_info* info : nics) {
    const bool is_in_share = std::ranges::count(share, info) > 0;
    if (!is_in_share && !(of_tiers != "=" && FilterAdmits(of_tiers, DeviceOf(*info), 1))) continue;
    chosen.emplace_back(Prepare(library, settings, *info)).nic.only_for_tiers = !is_in_share;
  }
  return chosen;
}

bool UsesSockets(const fi_info& info) { return FilterAdmits("=tcp,net,udp,sockets", CoreOf(info)); }

std::string Describe(const fi_info& info, std::span<const rails::Nic> nics) {
  const auto name = [](std::string* text, const rails::Nic& nic) { *text += nic.device; };
  return FormatText("%s on %s", info.fabric_attr->prov_name,
                    nics.empty() ? DeviceOf(info) : absl::StrJoin(nics, ",", name));
}

}  // namespace hccl::ofi
