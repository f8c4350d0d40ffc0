// Times every type and operation against a float32 sum, for docs/performance.md.
//
//   kernel_times [INSTRUCTION_SET [cache|memory [TYPE [OPERATION]]]]
//
// Any argument may be `all`. Each figure is the median, over alternating batches, of the thread's
// CPU time for each byte read or written, divided by that of a float32 sum of the same form.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <string_view>
#include <vector>

#include "base/data_type.h"
#include "base/partial_type.h"
#include "hwy/targets.h"
#include "offload/kernels/instruction_sets.h"
#include "offload/kernels/reduce.h"
#include "offload/kernels/timing.h"
#include "support/reference.h"

namespace hccl {
namespace {

using kernel_test::CpuSeconds;
using kernel_test::Matches;
using kernel_test::Median;

constexpr size_t kOperandBytes = 64 << 10;  // Of a call's widest operand.
constexpr size_t kPage = 4096;
constexpr int kMostInputs = 8;

// The reductions that plans use. A ring's steps are of six ranks, so that an average also meets a
// divisor that is not a power of two.
struct Form {
  const char* name;
  int inputs;
  uint32_t ranks;
  bool partial_input;
  bool partial_output;
};
constexpr std::array<Form, 4> kForms = {{{"two", 2, 2, false, false},
                                         {"eight", kMostInputs, kMostInputs, false, false},
                                         {"step", 2, 6, true, true},
                                         {"last", 2, 6, true, false}}};

struct Place {
  const char* name;
  size_t bytes;  // That a batch's calls are spread over. With 0, they all use the same operands.
  size_t batch_bytes;
  int batches;
  double target;
};
constexpr std::array<Place, 2> kPlaces = {
    {{"cache", 0, 8 << 20, 15, 3}, {"memory", 256 << 20, 16 << 20, 9, 1.3}}};

// Integers are random bits. Floats are normally distributed, and one in a hundred is zero.
reference::Bytes Values(DataType type, std::mt19937& random) {
  reference::Bytes values(kOperandBytes);
  if (!IsFloat(type)) {
    for (std::byte& value : values) value = static_cast<std::byte>(random());
    return values;
  }
  std::normal_distribution<double> normal;
  for (size_t at = 0; at < values.size(); at += SizeOf(type)) {
    reference::Encode(type, random() % 100 == 0 ? 0 : normal(random), &values[at]);
  }
  return values;
}

// Copies of one reduction's operands, which its calls use in turn.
class Workload {
 public:
  explicit Workload(const Place& place)
      : place_(place), memory_(place.bytes + (kMostInputs + 2) * kOperandBytes) {}

  void Prepare(DataType type, ReduceOp op, const Form& form,
               const std::vector<reference::Bytes>& values) {
    const size_t partial_size = PartialTypeOf(type, op).size;
    const bool has_partials = !HasExactPartials(type, op);
    const size_t first_size = form.partial_input ? partial_size : SizeOf(type);
    const size_t count = kOperandBytes / first_size;
    sizes_.assign(form.inputs + 1, count * SizeOf(type));
    sizes_.front() = kOperandBytes;
    if (form.partial_output) sizes_.back() = kOperandBytes;
    call_bytes_ = 0;
    for (size_t size : sizes_) call_bytes_ += size;
    copies_ = std::max<size_t>(place_.bytes / call_bytes_, 1);
    next_ = 0;

    reference::Encode(type, 3, scalar_.data());
    const uint32_t raw_inputs = (1U << form.inputs) - (form.partial_input ? 2 : 1);
    reduction_ = {.inputs = addresses_.data(),
                  .outputs = &addresses_[form.inputs],
                  .count = count,
                  .num_inputs = form.inputs,
                  .num_outputs = 1,
                  .partial_inputs = form.partial_input && has_partials,
                  .scaled_inputs = op == ReduceOp::kPreMulSum ? raw_inputs : 0,
                  .scalar = scalar_.data(),
                  .divisor = op == ReduceOp::kAvg && !form.partial_output ? form.ranks : 1,
                  .ranks = form.ranks,
                  .partial_outputs = form.partial_output && has_partials};
    kernel_ = FindReduceKernel(type, op, reduction_);

    reference::Bytes first = values[0];
    if (reduction_.partial_inputs != 0) {
      const std::array inputs = {values[2].data(), values[3].data(), values[4].data()};
      std::byte* output = first.data();
      FindReduceKernel(type, op)({.inputs = inputs.data(),
                                  .outputs = &output,
                                  .count = count,
                                  .num_inputs = inputs.size(),
                                  .num_outputs = 1,
                                  .ranks = form.ranks,
                                  .partial_outputs = true});
    }
    for (size_t copy = 0; copy < copies_; ++copy) {
      PointAt(copy);
      for (int i = 0; i < form.inputs; ++i) {
        std::memcpy(addresses_[i], (i == 0 ? first : values[i]).data(), sizes_[i]);
      }
    }
  }

  double SecondsPerByte() {
    const size_t calls = place_.batch_bytes / call_bytes_;
    Call();
    const double start = CpuSeconds();
    for (size_t call = 0; call < calls; ++call) Call();
    return (CpuSeconds() - start) / static_cast<double>(calls * call_bytes_);
  }

 private:
  // Each operand's copies are consecutive, as the slices of a large buffer are.
  void PointAt(size_t copy) {
    std::byte* array = memory_.data() + -reinterpret_cast<uintptr_t>(memory_.data()) % kPage;
    for (size_t i = 0; i < sizes_.size(); ++i) {
      addresses_[i] = array + copy * sizes_[i];
      array += copies_ * sizes_[i];
    }
  }

  void Call() {
    PointAt(next_++ % copies_);
    kernel_(reduction_);
  }

  const Place place_;
  reference::Bytes memory_;
  std::vector<size_t> sizes_;
  size_t call_bytes_ = 0;
  size_t copies_ = 0;
  size_t next_ = 0;
  std::array<std::byte*, kMostInputs + 1> addresses_ = {};
  alignas(8) std::array<std::byte, 8> scalar_ = {};
  Reduction reduction_;
  ReduceKernel kernel_ = nullptr;
};

std::vector<reference::Bytes> Inputs(DataType type) {
  std::mt19937 random(1);
  std::vector<reference::Bytes> inputs(kMostInputs);
  for (reference::Bytes& input : inputs) input = Values(type, random);
  return inputs;
}

// Returns the number of pairs timed.
int PrintTable(const Place& place, std::string_view wanted_type, std::string_view wanted_op) {
  std::printf("\n%s, %s; * is over %g\n%-21s", KernelInstructionSet().c_str(), place.name,
              place.target, "");
  std::vector<Workload> sums;
  sums.reserve(kForms.size());
  for (const Form& form : kForms) {
    sums.emplace_back(place).Prepare(DataType::kFloat32, ReduceOp::kSum, form,
                                     Inputs(DataType::kFloat32));
    std::printf("%6s ", form.name);
  }
  Workload workload(place);
  std::array<std::vector<double>, kForms.size()> sum_times;
  int pairs = 0;
  for (size_t t = 0; t < kDataTypeNames.size(); ++t) {
    const auto type = static_cast<DataType>(t);
    if (!Matches(wanted_type, Name(type))) continue;
    const std::vector<reference::Bytes> inputs = Inputs(type);
    for (size_t o = 0; o < kReduceOpNames.size(); ++o) {
      const auto op = static_cast<ReduceOp>(o);
      if (!Supports(type, op) || !Matches(wanted_op, Name(op))) continue;
      ++pairs;
      std::printf("\n%-11s%-10s", Name(type), Name(op));
      for (size_t f = 0; f < kForms.size(); ++f) {
        workload.Prepare(type, op, kForms[f], inputs);
        std::vector<double> ratios(place.batches);
        for (double& ratio : ratios) {
          const double sum_time = sum_times[f].emplace_back(sums[f].SecondsPerByte());
          ratio = workload.SecondsPerByte() / sum_time;
        }
        std::printf("%6.2f%c", Median(ratios), Median(ratios) > place.target ? '*' : ' ');
      }
    }
  }
  if (pairs == 0) return 0;
  std::printf("\n%-21s", "float32 sum, GB/s");
  for (const std::vector<double>& times : sum_times) std::printf("%6.1f ", 1e-9 / Median(times));
  std::printf("\n");
  return pairs;
}

}  // namespace
}  // namespace hccl

int main(int argc, char** argv) {
  const auto argument = [&](int i) { return i < argc ? argv[i] : "all"; };
  int pairs = 0;
  for (const auto& [name, targets] : hccl::kernel_test::InstructionSets()) {
    if (argc > 5 || !hccl::Matches(argument(1), name)) continue;
    hwy::SetSupportedTargetsForTest(targets);
    for (const hccl::Place& place : hccl::kPlaces) {
      if (!hccl::Matches(argument(2), place.name)) continue;
      pairs += hccl::PrintTable(place, argument(3), argument(4));
    }
  }
  if (pairs > 0) return 0;
  std::fprintf(stderr,
               "\nNothing that is supported matches. Usage: kernel_times [INSTRUCTION_SET "
               "[cache|memory [TYPE [OPERATION]]]]\n");
  return 2;
}
