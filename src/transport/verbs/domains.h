// A protection domain on each device, and the registration of memory in all of them.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "transport/network/registration.h"
#include "transport/verbs/port.h"

namespace hccl::verbs {

class Domains final : public network::Registrar {
 public:
  Domains(const Library& library, bool relaxed_ordering)
      : library_(library), relaxed_ordering_(relaxed_ordering) {}

  StatusOr<ibv_pd*> Add(const Port& port);
  // Undoes Add, before any memory has been registered.
  void RemoveLast() { each_.pop_back(); }
  // The device has failed, and would refuse all memory. Its keys are zero from then on.
  void Retire(int device) { each_[device].retired = true; }

  StatusOr<network::Registration> Register(std::span<std::byte> bytes,
                                           network::Access access) override;
  StatusOr<network::Region> RegisterOnDevice(const DeviceRegion& region) const;
  // Makes an implicit on-demand paging region. The kernel keeps it in step with the page tables, so
  // it never serves stale pages. It fails unless every device has the feature.
  StatusOr<network::Registration> RegisterAllMemory() const;

 private:
  struct Domain {
    std::shared_ptr<ibv_context> context;
    Owned<ibv_pd> domain;
    bool retired = false;
  };

  int FlagsOf(network::Access access) const;
  StatusOr<network::Registration> Pin(std::span<std::byte> bytes, int flags) const;
  StatusOr<network::Registration> PinDmaBuf(const DeviceRegion& region, int flags) const;
  StatusOr<network::Registration> PinOnEach(size_t bytes,
                                            absl::FunctionRef<ibv_mr*(ibv_pd*)> pin) const;

  const Library& library_;
  const bool relaxed_ordering_;
  std::vector<Domain> each_;
};

}  // namespace hccl::verbs
