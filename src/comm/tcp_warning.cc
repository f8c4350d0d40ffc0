#include "comm/tcp_warning.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/name_filter.h"
#include "base/process.h"
#include "transport/transports.h"

namespace hccl {
namespace {

// A container may see the kernel's devices, and lack the library or the device files. A build
// without libfabric does not look for Slingshot's.
bool KernelHasDevice(TransportKind kind, const std::string& sysfs) {
  std::error_code missing;
  const char* folder = kind == TransportKind::kVerbs ? "/class/infiniband" : "/class/cxi";
  return !std::filesystem::is_empty(sysfs + folder, missing) && !missing;
}

const std::string& ForbidderOf(TransportKind kind, const Settings& settings) {
  return settings.forbidden_by[static_cast<size_t>(kind)];
}

// Whether the user has reason to expect that this rank uses the transport.
bool IsExpected(TransportKind kind, const Settings& settings, const std::string& sysfs) {
  if (settings.transports != 0) return settings.Allows(kind);
  if (KernelHasDevice(kind, sysfs)) return true;
  if (kind == TransportKind::kOfi) return IsOfiWanted(settings);
  // Users forbid verbs where the devices misbehave, so those are not opened.
  if (!settings.Allows(kind)) return false;
  const bool nccl_asks =
      absl::EndsWithIgnoreCase(ForbidderOf(TransportKind::kOfi, settings), "=IB");
  return nccl_asks || settings.gpudirect || !settings.ib_hca.empty() ||
         ListRdmaPorts(settings).ok();
}

std::string WhyNotOffered(TransportKind kind, const Settings& settings) {
  if (!settings.Allows(kind)) {
    return settings.transports != 0
               ? FormatText("HCCL_TRANSPORT leaves out %s", Name(kind))
               : FormatText("%s forbids %s", ForbidderOf(kind, settings), Name(kind));
  }
  const Status usable = CheckRdma(kind, settings);
  return FormatText("%s is unusable: %s", Name(kind),
                    usable.ok() ? "it was not ready at start-up" : usable.message());
}

void WarnOfTcpTransport(const NegotiatedConfig& negotiated, int rank, const std::vector<int>& peers,
                        const Settings& settings, const std::string& sysfs) {
  std::vector<std::string> reasons;
  for (const TransportKind kind : {TransportKind::kVerbs, TransportKind::kOfi}) {
    const auto offers = [&](int each) { return (negotiated.transports[each] & Bit(kind)) != 0; };
    if (offers(rank)) {
      if (!IsFirstTime(FormatText("a peer lacks %s", Name(kind)))) continue;
      reasons.push_back(FormatText("rank %d does not offer %s", peers[0], Name(kind)));
    } else if (std::ranges::any_of(peers, offers) || IsExpected(kind, settings, sysfs)) {
      std::string reason = WhyNotOffered(kind, settings);
      if (IsFirstTime(reason)) reasons.push_back(std::move(reason));
    }
  }
  if (reasons.empty()) return;
  Log(LogLevel::kWarn, "rank %d falls back to tcp between hosts, because %s", rank,
      absl::StrJoin(reasons, "; "));
}

// libfabric has providers that run on sockets, and it offers them where no other works.
void WarnOfSocketProvider(int rank, bool offers_verbs, const Settings& settings,
                          const std::string& sysfs) {
  const bool has_device =
      KernelHasDevice(TransportKind::kVerbs, sysfs) || KernelHasDevice(TransportKind::kOfi, sysfs);
  if (!has_device || !IsFirstTime("libfabric's provider")) return;
  const std::string provider = DescribeOfiProvider(settings).value_or("");
  if (!FilterAdmits("=tcp,sockets,net,udp", provider.substr(0, provider.find_first_of("; ")))) {
    return;
  }
  const std::optional<std::string> named = EnvironmentValue("FI_PROVIDER");
  Log(LogLevel::kWarn,
      "rank %d has an RDMA device but uses libfabric's %s between hosts, because %s; %s", rank,
      provider, named ? "FI_PROVIDER=" + *named + " chooses it" : "no other provider suits",
      offers_verbs ? "a peer does not offer verbs"
                   : WhyNotOffered(TransportKind::kVerbs, settings));
}

}  // namespace

void WarnOfTcp(const NegotiatedConfig& negotiated, int rank, const Settings& settings,
               const std::string& sysfs) {
  std::vector<int> over_tcp;
  bool uses_ofi = false;
  for (int peer = 0; peer < negotiated.profile.ranks; ++peer) {
    if (negotiated.topology.SameHost(rank, peer)) continue;
    const TransportKind kind = negotiated.TransportBetween(rank, peer);
    if (kind == TransportKind::kTcp) over_tcp.push_back(peer);
    uses_ofi |= kind == TransportKind::kOfi;
  }
  if (!over_tcp.empty()) WarnOfTcpTransport(negotiated, rank, over_tcp, settings, sysfs);
  if (uses_ofi) {
    const bool offers_verbs = (negotiated.transports[rank] & Bit(TransportKind::kVerbs)) != 0;
    WarnOfSocketProvider(rank, offers_verbs, settings, sysfs);
  }
}

}  // namespace hccl
