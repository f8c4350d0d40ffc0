// The part of hccl.hpp that needs no communicator: errors, element types, ranges and buffers.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "hccl.h"

namespace hccl {
inline namespace v1 {

class Exception : public std::runtime_error {
 public:
  Exception(hcclResult_t result, const std::string& sentence)
      : std::runtime_error(sentence), result_(result) {}
  hcclResult_t result() const noexcept { return result_; }

 private:
  hcclResult_t result_;
};

// Throws unless the C call that this thread has just made succeeded.
inline void Check(hcclResult_t result) {
  if (result == hcclSuccess) return;
  const std::string sentence = hcclGetLastError(nullptr);
  throw Exception(result, sentence.empty() ? hcclGetErrorString(result) : sentence);
}

// The floats that C++20 lacks, as their bits.
enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
enum class Float8e4m3 : uint8_t {};
enum class Float8e5m2 : uint8_t {};

namespace detail {

template <hcclDataType_t kType>
using Is = std::integral_constant<hcclDataType_t, kType>;

template <typename T>
constexpr hcclDataType_t IntegerType() {
  constexpr bool kSigned = std::is_signed_v<T>;
  if (sizeof(T) == 1) return kSigned ? hcclInt8 : hcclUint8;
  if (sizeof(T) == 2) return kSigned ? hcclInt16 : hcclUint16;
  if (sizeof(T) == 4) return kSigned ? hcclInt32 : hcclUint32;
  return kSigned ? hcclInt64 : hcclUint64;
}

template <auto kFree>
struct Freer {
  void operator()(auto* handle) const noexcept { kFree(handle); }
};

}  // namespace detail

// The hcclDataType_t of T, as `value`. Specialise it for your own types, such as a half.
template <typename T>
struct DataTypeOf {};
// clang-format off
template <std::integral T> requires(sizeof(T) <= 8)
struct DataTypeOf<T> : detail::Is<detail::IntegerType<T>()> {};
template <> struct DataTypeOf<bool> : detail::Is<hcclBool> {};
template <> struct DataTypeOf<std::byte> : detail::Is<hcclUint8> {};
template <> struct DataTypeOf<float> : detail::Is<hcclFloat32> {};
template <> struct DataTypeOf<double> : detail::Is<hcclFloat64> {};
template <> struct DataTypeOf<Float16> : detail::Is<hcclFloat16> {};
template <> struct DataTypeOf<Bfloat16> : detail::Is<hcclBfloat16> {};
template <> struct DataTypeOf<Float8e4m3> : detail::Is<hcclFloat8e4m3> {};
template <> struct DataTypeOf<Float8e5m2> : detail::Is<hcclFloat8e5m2> {};

template <typename T>
concept Element = requires { DataTypeOf<T>::value; };

// A span, or a named container: a temporary one would be gone before a stream or a group used it.
template <typename R>
concept Input = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
                std::ranges::borrowed_range<R> && Element<std::ranges::range_value_t<R>>;

template <typename R>
concept Output = Input<R> && std::ranges::output_range<R, std::ranges::range_value_t<R>>;

template <typename R, typename In>
concept OutputFor = Output<R> &&
                    std::same_as<std::ranges::range_value_t<R>, std::ranges::range_value_t<In>>;
// clang-format on

// Zeroed elements from hcclMemAlloc, which peers on this host can reach directly.
template <Element T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) : size_(size) {
    if (size > PTRDIFF_MAX / sizeof(T)) {
      throw Exception(hcclInvalidArgument, std::to_string(size) + " elements cannot fit in memory");
    }
    void* memory = nullptr;
    if (size > 0) Check(hcclMemAlloc(&memory, size * sizeof(T)));
    data_.reset(static_cast<T*>(memory));
    std::fill(begin(), end(), T{});
  }

  size_t size() const noexcept { return data_ ? size_ : 0; }
  T* data() noexcept { return data_.get(); }
  const T* data() const noexcept { return data_.get(); }
  T* begin() noexcept { return data(); }
  const T* begin() const noexcept { return data(); }
  T* end() noexcept { return data() + size(); }
  const T* end() const noexcept { return data() + size(); }
  T& operator[](size_t i) noexcept { return data()[i]; }
  const T& operator[](size_t i) const noexcept { return data()[i]; }

 private:
  std::unique_ptr<T, detail::Freer<hcclMemFree>> data_;
  size_t size_ = 0;
};

}  // namespace v1
}  // namespace hccl
