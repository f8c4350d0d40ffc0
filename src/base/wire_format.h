// The formats in which floats may cross a link. docs/wire.md has their layouts and scaling rules.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/data_type.h"

namespace hccl {

// The values are those of hcclWire_t.
enum class WireFormat : uint8_t { kExact, kBfloat16, kInt8, kMxfp8, kNvfp4 };

// Every lossy format encodes this many values at a time, apart from all others.
constexpr size_t kWireGroup = 64;

struct WireFormatInfo {
  const char* name;
  size_t group_bytes;
};

constexpr std::array<WireFormatInfo, 5> kWireFormats = {
    {{"exact", 0}, {"bfloat16", 128}, {"int8", 68}, {"mxfp8", 66}, {"nvfp4", 37}}};

constexpr const char* Name(WireFormat format) {
  return kWireFormats[static_cast<size_t>(format)].name;
}

constexpr bool HasWireFormats(DataType type) {
  return type == DataType::kFloat32 || type == DataType::kBfloat16 || type == DataType::kFloat16;
}

// The format is lossy. The last group is padded with zeros.
constexpr size_t EncodedBytes(WireFormat format, size_t count) {
  return (count + kWireGroup - 1) / kWireGroup *
         kWireFormats[static_cast<size_t>(format)].group_bytes;
}

}  // namespace hccl
