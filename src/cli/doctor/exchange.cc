#include "cli/doctor/exchange.h"

#include <nlohmann/json.hpp>

#include "cli/status_of.h"

namespace hccl::doctor {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rail, kind, name, interface, address, subnet, fault, firmware,
                                   speed, mtu, largest_mtu, gid_index, roce_version, up)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Facts, host, host_key, memlock, descriptors, socket_streams,
                                   wants_rdma, no_rdma, ofi_provider, rails, versions, settings,
                                   bad_settings, unknown_variables, inherited_from)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(End, rank, rail)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Measurement, a, b, outcome, bandwidth, latency_ps, error)

// The values travel as CBOR, because JSON's text cannot hold a setting that is not UTF-8.
template <typename T>
StatusOr<std::vector<T>> ShareAmong(hcclComm_t comm, const T& mine) {
  std::vector<uint8_t> own = nlohmann::json::to_cbor(mine);
  uint64_t longest = own.size();
  int ranks = 0;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommCount(comm, &ranks)));
  HCCL_RETURN_IF_ERROR(
      StatusOf(hcclAllReduce(&longest, &longest, 1, hcclUint64, hcclMax, comm, nullptr)));
  own.resize(longest);
  std::vector<uint8_t> all(longest * ranks);
  HCCL_RETURN_IF_ERROR(
      StatusOf(hcclAllGather(own.data(), all.data(), longest, hcclUint8, comm, nullptr)));
  std::vector<T> values(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const uint8_t* const padded = &all[rank * longest];
    try {
      nlohmann::json::from_cbor(padded, padded + longest, /*strict=*/false).get_to(values[rank]);
    } catch (const nlohmann::json::exception&) {
      return Error(hcclInvalidUsage, "rank %d runs another build of hccl", rank);
    }
  }
  return values;
}

template StatusOr<std::vector<Facts>> ShareAmong(hcclComm_t, const Facts&);
template StatusOr<std::vector<Measurement>> ShareAmong(hcclComm_t, const Measurement&);
template StatusOr<std::vector<std::string>> ShareAmong(hcclComm_t, const std::string&);

}  // namespace hccl::doctor
