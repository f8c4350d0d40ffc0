#include "api/entry.h"
#include "cuda/entry.h"
#include "offload/kernels/wire.h"

namespace hccl {
namespace {

Status CheckValues(const void* values, size_t count, DataType type) {
  if (count == 0) return OkStatus();
  HCCL_RETURN_IF_ERROR(NotNull(values, "values"));
  if (ValueOf(values) % SizeOf(type) != 0) {
    return Error(hcclInvalidArgument, "values, at %p, is not aligned to its type", values);
  }
  if (count > (UINTPTR_MAX - ValueOf(values)) / SizeOf(type)) {
    return Error(hcclInvalidArgument, "%d elements do not fit in memory", count);
  }
  return cuda::RefuseDeviceMemory(values, "values");
}

}  // namespace
}  // namespace hccl

using namespace hccl;

hcclResult_t hcclQuantize(void* values, size_t count, hcclDataType_t datatype, hcclWire_t wire) {
  const auto format = static_cast<unsigned>(wire);
  return Enter(__func__, [&] {
    DataType type{};
    HCCL_RETURN_IF_ERROR(Convert(datatype, type));
    if (!HasWireFormats(type)) {
      return Error(hcclInvalidArgument,
                   "wire formats serve float32, bfloat16 and float16, but not %s", Name(type));
    }
    if (format >= kWireFormats.size()) {
      return Error(hcclInvalidArgument, "%d is not a wire format", static_cast<int>(format));
    }
    HCCL_RETURN_IF_ERROR(CheckValues(values, count, type));
    if (count == 0 || format == hcclWireExact) return OkStatus();
    auto* const data = static_cast<std::byte*>(values);
    WireReduction copy = {
        {.inputs = &data, .outputs = &data, .count = count, .num_inputs = 1, .num_outputs = 1}};
    copy.quantize_outputs = true;
    FindWireKernel(static_cast<WireFormat>(format), type)(copy);
    return OkStatus();
  });
}
