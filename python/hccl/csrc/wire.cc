#include "wire.h"

#include <ATen/ThreadLocalPythonObjects.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "error.h"
#include "per_process.h"
#include "types.h"

namespace hccl::pytorch {
namespace {

using Slots = at::impl::ThreadLocalPythonObjects;
constexpr char kWireSlot[] = "hccl.wire";

thread_local std::vector<std::shared_ptr<Wire>> outer_wires;
thread_local int64_t last_attached = 0;

struct WiresOfCallbacks {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<Wire>> by_position;
};

void SetWire(std::shared_ptr<Wire> wire) {
  if (wire != Wire::Current()) Slots::set(kWireSlot, std::move(wire));
}

void PushWire(std::shared_ptr<Wire> wire) {
  outer_wires.push_back(Wire::Current());
  SetWire(std::move(wire));
}

std::shared_ptr<Wire> TakeWireOfCallback(int64_t position) {
  if (!Wire::AnyExists()) return nullptr;
  auto& kept = PerProcess<WiresOfCallbacks>();
  const std::lock_guard lock(kept.mutex);
  auto entry = kept.by_position.extract(position);
  return entry.empty() ? nullptr : std::move(entry.mapped());
}

}  // namespace

Wire::Wire(hcclWire_t format, std::string tier)
    : c10::SafePyObject(nullptr, nullptr), tier_(std::move(tier)) {
  config_.wire = format;
  config_.wireTier = tier_.c_str();
  ++instances_;
}

std::shared_ptr<Wire> Wire::Find() {
  return Slots::contains(kWireSlot) ? std::static_pointer_cast<Wire>(Slots::get(kWireSlot))
                                    : nullptr;
}

void EnterWire(int64_t format, std::string tier) {
  PushWire(format == hcclWireExact
               ? nullptr
               : std::make_shared<Wire>(static_cast<hcclWire_t>(format), std::move(tier)));
}

void LeaveWire() {
  HCCL_REQUIRE(!outer_wires.empty(), "hccl.wire must be left on the thread that entered it");
  SetWire(std::move(outer_wires.back()));
  outer_wires.pop_back();
}

void KeepWireForCallback(int64_t position) {
  last_attached = position;
  std::shared_ptr<Wire> wire = Wire::Current();
  if (wire == nullptr) return;
  auto& kept = PerProcess<WiresOfCallbacks>();
  const std::lock_guard lock(kept.mutex);
  kept.by_position.emplace(position, std::move(wire));
}

void EnterWireOfCallback(int64_t position) {
  PushWire(TakeWireOfCallback(position != 0 ? position : last_attached));
}

void Quantize(const at::Tensor& tensor, int64_t format) {
  HCCL_REQUIRE(tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_complex(),
               "only contiguous, real CPU tensors can be quantized");
  const hcclResult_t result = hcclQuantize(tensor.data_ptr(), tensor.numel(), Element(tensor).type,
                                           static_cast<hcclWire_t>(format));
  HCCL_REQUIRE(result == hcclSuccess, hcclGetLastError(nullptr));
}

}  // namespace hccl::pytorch
