#include "cli/doctor/exchange.h"

#include <type_traits>

#include "cli/status_of.h"
#include "control/message.h"

namespace hccl::doctor {
namespace {

// One list of fields serves both ways. Start-up has shown that all ranks run one version.
class Archive {
 public:
  Archive() = default;
  explicit Archive(absl::string_view input) : input_(input), reading_(true) {}

  const std::string& output() const { return output_; }
  bool good() const { return good_; }

  template <typename T>
  void Pass(T& value) {
    if (!reading_) {
      output_ += BytesOf(value);
    } else if (const std::optional<T> taken = Take<T>(input_)) {
      value = *taken;
    } else {
      good_ = false;
    }
  }
  void Pass(std::string& text) { PassList(text); }
  template <typename T>
  void Pass(std::vector<T>& list) {
    PassList(list);
  }
  void Pass(std::pair<std::string, std::string>& entry) { PassAll(entry.first, entry.second); }
  void Pass(std::map<std::string, std::string>& map) {
    std::vector<std::pair<std::string, std::string>> entries(map.begin(), map.end());
    Pass(entries);
    map.insert(entries.begin(), entries.end());
  }
  void Pass(Rail& r) {
    PassAll(r.kind, r.name, r.interface, r.address, r.subnet, r.fault, r.firmware, r.speed, r.mtu,
            r.largest_mtu, r.gid_index, r.roce_version, r.up);
  }
  void Pass(Facts& f) {
    PassAll(f.host, f.host_key, f.memlock, f.descriptors, f.socket_streams, f.wants_rdma, f.no_rdma,
            f.ofi_provider, f.rails, f.versions, f.settings, f.bad_settings, f.unknown_variables,
            f.inherited_from);
  }
  void Pass(Measurement& m) { PassAll(m.a, m.b, m.outcome, m.bandwidth, m.latency_ps, m.error); }

 private:
  template <typename... Fields>
  void PassAll(Fields&... fields) {
    (Pass(fields), ...);
  }

  template <typename List>
  void PassList(List& list) {
    uint64_t size = list.size();
    Pass(size);
    good_ &= !reading_ || size <= input_.size();
    if (!good_) return;
    list.resize(size);
    for (auto& item : list) Pass(item);
  }

  std::string output_;
  absl::string_view input_;
  bool reading_ = false;
  bool good_ = true;
};

template <typename T>
StatusOr<std::vector<T>> Share(hcclComm_t comm, T mine) {
  Archive writer;
  writer.Pass(mine);
  std::string own = writer.output();
  uint64_t longest = own.size();
  int ranks = 0;
  HCCL_RETURN_IF_ERROR(StatusOf(hcclCommCount(comm, &ranks)));
  HCCL_RETURN_IF_ERROR(
      StatusOf(hcclAllReduce(&longest, &longest, 1, hcclUint64, hcclMax, comm, nullptr)));
  own.resize(longest);
  std::string all(longest * ranks, '\0');
  HCCL_RETURN_IF_ERROR(
      StatusOf(hcclAllGather(own.data(), all.data(), longest, hcclUint8, comm, nullptr)));
  std::vector<T> values(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Archive reader(absl::string_view(all).substr(rank * longest, longest));
    reader.Pass(values[rank]);
    if (!reader.good()) return Error(hcclInvalidUsage, "rank %d runs another build of hccl", rank);
  }
  return values;
}

}  // namespace

StatusOr<std::vector<Facts>> ShareAmong(hcclComm_t comm, Facts mine) {
  return Share(comm, std::move(mine));
}
StatusOr<std::vector<Measurement>> ShareAmong(hcclComm_t comm, Measurement mine) {
  return Share(comm, std::move(mine));
}
StatusOr<std::vector<std::string>> ShareAmong(hcclComm_t comm, std::string mine) {
  return Share(comm, std::move(mine));
}

}  // namespace hccl::doctor
