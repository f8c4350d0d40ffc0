// Encodes the float32s on its standard input, for wire_torchao.py. It writes their encoding, and
// then the float32s that this decodes to, once for each instruction set.
//
//   wire_encode FORMAT
#include <array>
#include <cstdio>
#include <string_view>
#include <vector>

#include "hwy/targets.h"
#include "offload/kernels/instruction_sets.h"
#include "offload/kernels/wire.h"

namespace hccl {
namespace {

void Encode(WireFormat format) {
  std::vector<float> values;
  for (float value = 0; std::fread(&value, sizeof(value), 1, stdin) == 1;) values.push_back(value);
  std::vector<std::byte> encoded(EncodedBytes(format, values.size()));
  std::vector<std::byte> decoded(values.size() * sizeof(float));
  const auto* input = reinterpret_cast<const std::byte*>(values.data());
  const std::array outputs = {encoded.data(), decoded.data()};
  WireReduction r = {{.inputs = &input,
                      .outputs = outputs.data(),
                      .count = values.size(),
                      .num_inputs = 1,
                      .num_outputs = 2}};
  r.encoded_outputs = 1;
  r.quantize_outputs = true;
  for (const auto& [name, targets] : kernel_test::InstructionSets()) {
    hwy::SetSupportedTargetsForTest(targets);
    FindWireKernel(format, DataType::kFloat32)(r);
    std::fwrite(encoded.data(), 1, encoded.size(), stdout);
    std::fwrite(decoded.data(), 1, decoded.size(), stdout);
  }
}

}  // namespace
}  // namespace hccl

int main(int argc, char** argv) {
  for (size_t format = 1; format < hccl::kWireFormats.size() && argc == 2; ++format) {
    if (std::string_view(argv[1]) != hccl::kWireFormats[format].name) continue;
    hccl::Encode(static_cast<hccl::WireFormat>(format));
    return 0;
  }
  std::fprintf(stderr, "Usage: wire_encode bfloat16|int8|mxfp8|nvfp4\n");
  return 2;
}
