// Which transports two ranks have found unusable between them, and why. It is sent as it is.
#pragma once

#include <array>
#include <string>

#include "base/settings.h"

namespace hccl {

class LinkRefusals {
 public:
  // Each end's first reason is kept.
  void Add(TransportKind kind, int rank, int peer, absl::string_view why) {
    Reason& reason = reasons_[static_cast<size_t>(kind)][rank < peer ? 0 : 1];
    if (reason.front() != '\0') return;
    absl::SNPrintF(reason.data(), reason.size(), "on rank %d (%s)", rank, why);
  }

  void Merge(const LinkRefusals& other) {
    for (size_t kind = 0; kind < reasons_.size(); ++kind) {
      for (const size_t end : {0, 1}) {
        Reason& reason = reasons_[kind][end];
        if (reason.front() == '\0') reason = other.reasons_[kind][end];
        reason.back() = '\0';
      }
    }
  }

  // The bits of the transports that either end has refused.
  uint8_t kinds() const {
    uint8_t bits = 0;
    for (size_t kind = 0; kind < reasons_.size(); ++kind) {
      const auto& [lower, higher] = reasons_[kind];
      if (lower.front() != '\0' || higher.front() != '\0') {
        bits |= Bit(static_cast<TransportKind>(kind));
      }
    }
    return bits;
  }

  // Such as "shm failed on rank 1 (...)". Empty if nothing was refused.
  std::string Describe() const {
    std::string text;
    for (size_t kind = 0; kind < reasons_.size(); ++kind) {
      const std::string lower = reasons_[kind][0].data();
      const std::string higher = reasons_[kind][1].data();
      if (lower.empty() && higher.empty()) continue;
      AppendText(&text, "%s%s failed %s%s%s", text.empty() ? "" : "; ", kTransportNames[kind],
                 lower, lower.empty() || higher.empty() ? "" : " and ", higher);
    }
    return text;
  }

 private:
  using Reason = std::array<char, 320>;

  // By transport, the lower rank's and the higher rank's.
  std::array<std::array<Reason, 2>, kTransportNames.size()> reasons_{};
};

}  // namespace hccl
