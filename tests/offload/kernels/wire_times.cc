// Times the kernels of the wire formats, for docs/wire.md.
//
//   wire_times [INSTRUCTION_SET [cache|memory]]
//
// Either argument may be `all`. Each figure is the median over batches, in billions of values for
// each second of the thread's CPU time, times 4: GB/s of float32, whatever the type.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include "hwy/aligned_allocator.h"
#include "hwy/targets.h"
#include "offload/kernels/instruction_sets.h"
#include "offload/kernels/timing.h"
#include "offload/kernels/wire.h"
#include "support/reference.h"

namespace hccl::kernel_test {
namespace {

constexpr size_t kCount = 16 << 10;  // Of one call.
constexpr size_t kCallsInBatch = 128;
constexpr int kBatches = 9;

// The plain input, if there is one, is the last. The encoded output is the first.
struct Form {
  const char* name;
  int encoded_inputs;
  int plain_inputs;
  int encoded_outputs;
  int plain_outputs;
};
constexpr std::array<Form, 6> kForms = {{{"encode", 0, 1, 1, 0},
                                         {"decode", 1, 0, 0, 1},
                                         {"add", 1, 1, 0, 1},
                                         {"step", 1, 1, 1, 0},
                                         {"last2", 1, 1, 1, 1},
                                         {"last8", 7, 1, 1, 1}}};

// The calls take consecutive slices of each operand in turn.
struct Place {
  const char* name;
  size_t slices;
};
constexpr std::array<Place, 2> kPlaces = {{{"cache", 1}, {"memory", 2048}}};

class Operand {
 public:
  Operand(const reference::Bytes& slice, size_t slices)
      : size_(slice.size()), memory_(hwy::AllocateAligned<std::byte>(size_ * slices)) {
    for (size_t i = 0; i < slices; ++i) std::copy(slice.begin(), slice.end(), Slice(i));
  }

  std::byte* Slice(size_t index) const { return memory_.get() + index * size_; }

 private:
  size_t size_;
  hwy::AlignedFreeUniquePtr<std::byte[]> memory_;
};

void PrintRow(WireFormat format, DataType type, const Place& place) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  std::vector<double> values(kCount);
  for (double& value : values) value = normal(random);
  const reference::Bytes plain = reference::Encode(type, values);
  reference::Bytes encoded(EncodedBytes(format, kCount));
  std::array<const std::byte*, 8> inputs = {plain.data()};
  std::array<std::byte*, 2> outputs = {encoded.data()};
  WireReduction r = {{.inputs = inputs.data(),
                      .outputs = outputs.data(),
                      .count = kCount,
                      .num_inputs = 1,
                      .num_outputs = 1}};
  r.encoded_outputs = 1;
  const WireKernel kernel = FindWireKernel(format, type);
  kernel(r);

  const Operand plain_input(plain, place.slices);
  const Operand plain_output(plain, place.slices);
  const Operand encoded_input(encoded, place.slices * 7);
  const Operand encoded_output(encoded, place.slices);
  size_t slice = 0;
  std::printf("%-9s%-9s", Name(format), Name(type));
  for (const Form& form : kForms) {
    r.num_inputs = form.encoded_inputs + form.plain_inputs;
    r.num_outputs = form.encoded_outputs + form.plain_outputs;
    r.encoded_inputs = (1U << form.encoded_inputs) - 1;
    r.encoded_outputs = form.encoded_outputs;
    r.quantize_outputs = r.num_outputs == 2;
    std::vector<double> times(kBatches);
    for (double& time : times) {
      const double start = CpuSeconds();
      for (size_t call = 0; call < kCallsInBatch; ++call, slice = (slice + 1) % place.slices) {
        for (int i = 0; i < form.encoded_inputs; ++i) {
          inputs[i] = encoded_input.Slice(i * place.slices + slice);
        }
        inputs[form.encoded_inputs] = plain_input.Slice(slice);
        outputs[0] = encoded_output.Slice(slice);
        outputs[form.encoded_outputs] = plain_output.Slice(slice);
        kernel(r);
      }
      time = CpuSeconds() - start;
    }
    std::printf("%8.1f", 1e-9 * kCallsInBatch * kCount * sizeof(float) / Median(times));
  }
  std::printf("\n");
}

void PrintTable(const Place& place) {
  std::printf("\n%s, %s\n%18s", KernelInstructionSet().c_str(), place.name, "");
  for (const Form& form : kForms) std::printf("%8s", form.name);
  std::printf("\n");
  for (size_t format = 1; format < kWireFormats.size(); ++format) {
    for (DataType type : {DataType::kFloat32, DataType::kBfloat16, DataType::kFloat16}) {
      PrintRow(static_cast<WireFormat>(format), type, place);
    }
  }
}

}  // namespace
}  // namespace hccl::kernel_test

int main(int argc, char** argv) {
  namespace test = hccl::kernel_test;
  const auto argument = [&](int i) { return i < argc ? argv[i] : "all"; };
  int tables = 0;
  for (const auto& [name, targets] : test::InstructionSets()) {
    if (argc > 3 || !test::Matches(argument(1), name)) continue;
    hwy::SetSupportedTargetsForTest(targets);
    for (const test::Place& place : test::kPlaces) {
      if (!test::Matches(argument(2), place.name)) continue;
      test::PrintTable(place);
      ++tables;
    }
  }
  if (tables > 0) return 0;
  std::fprintf(stderr, "Nothing matches. Usage: wire_times [INSTRUCTION_SET [cache|memory]]\n");
  return 2;
}
