// What streams do to memory without a kernel: copies, fills, and writes of and waits for words.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

// One end of a copy. CU_MEMORYTYPE_UNIFIED leaves it to the address to say where it is.
struct End {
  CUdeviceptr address;
  CUmemorytype type = CU_MEMORYTYPE_UNIFIED;
  size_t pitch = 0;
};

End OnHost(const void* pointer) {
  return {reinterpret_cast<CUdeviceptr>(pointer), CU_MEMORYTYPE_HOST};
}
End OnDevice(CUdeviceptr address) { return {address, CU_MEMORYTYPE_DEVICE}; }

End EndOf2D(CUmemorytype type, const void* host, CUdeviceptr device, size_t x, size_t y,
            size_t pitch, size_t width) {
  Require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE ||
          type == CU_MEMORYTYPE_UNIFIED);
  Require(pitch >= x + width && pitch <= INT32_MAX);
  return {(type == CU_MEMORYTYPE_HOST ? OnHost(host).address : device) + y * pitch + x, type,
          pitch};
}

const Region* CheckedRegion(const End& end, size_t span) {
  const Region* region = RegionOf(end.address, span);
  Require(end.address != 0);
  Require(end.type != CU_MEMORYTYPE_DEVICE || region != nullptr);
  Require(end.type != CU_MEMORYTYPE_HOST || region == nullptr || region->file < 0);
  return region;
}

char* Locate(const End& end, size_t span, bool pageable) {
  if (pageable) return reinterpret_cast<char*>(end.address);  // NOLINT
  return Backing(RegionInUse(end.address, span, "a copy"), end.address);
}

void Copy(CUstream handle, End to, End from, size_t width, size_t height = 1, bool blocks = false) {
  const StreamPtr stream = StreamOf(handle);
  Current();
  if (width == 0 || height == 0) return;
  const size_t to_span = (height - 1) * to.pitch + width;
  const size_t from_span = (height - 1) * from.pitch + width;
  const Region* target = CheckedRegion(to, to_span);
  const Region* source = CheckedRegion(from, from_span);
  const bool to_pageable = target == nullptr;
  const bool from_pageable = source == nullptr;
  const bool corrupts =
      !to_pageable && IsPeerMemory(*stream->context, *target) && IsSet("CUDA_MOCK_CORRUPT_PEER");
  const auto run = [=] {
    char* output = Locate(to, to_span, to_pageable);
    const char* input = Locate(from, from_span, from_pageable);
    for (size_t row = 0; row < height; ++row, output += to.pitch, input += from.pitch) {
      if (output < input + width && input < output + width) Fault("a copy overlaps itself");
      std::memcpy(output, input, width);
      if (corrupts) Corrupt(output, width);
    }
  };
  // A copy from host to host is synchronous too, even between pinned buffers.
  Launch(stream, run,
         blocks || to_pageable || from_pageable || (target->on_host() && source->on_host()));
}

void CopyNow(End to, End from, size_t bytes) {
  CheckUnsafeCall();
  Copy(CU_STREAM_LEGACY, to, from, bytes, 1, true);
}

template <typename Word>
StreamPtr StreamForWord(CUstream handle, CUdeviceptr address) {
  StreamPtr stream = StreamOf(handle);
  const Region* region = RegionOf(address, sizeof(Word));
  Require(address % sizeof(Word) == 0 && Reaches(*stream->context, region) &&
          region->kind != Region::kManaged);
  return stream;
}

template <typename Word>
Word* WordInUse(CUdeviceptr address) {
  const Region region = RegionInUse(address, sizeof(Word), "a stream memory operation");
  return reinterpret_cast<Word*>(Backing(region, address));
}

template <typename Word>
void WriteValue(CUstream handle, CUdeviceptr address, Word value, unsigned flags) {
  Require(flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER);
  Submit(StreamForWord<Word>(handle, address),
         [=] { __atomic_store_n(WordInUse<Word>(address), value, __ATOMIC_RELEASE); });
}

bool Satisfies(uint64_t word, uint64_t value, unsigned condition) {
  if (condition == CU_STREAM_WAIT_VALUE_EQ) return word == value;
  if (condition == CU_STREAM_WAIT_VALUE_AND) return (word & value) != 0;
  if (condition == CU_STREAM_WAIT_VALUE_NOR) return ~(word | value) != 0;
  return static_cast<int64_t>(word - value) >= 0;
}

void PollWord(CUdeviceptr address, uint64_t value, unsigned condition) {
  const uint64_t* word = WordInUse<uint64_t>(address);
  for (int polls = 0; !Satisfies(__atomic_load_n(word, __ATOMIC_ACQUIRE), value, condition);) {
    polls = std::min(polls + 1, 100);
    if (polls < 4) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(polls * polls / 10));
    }
  }
}

}  // namespace
}  // namespace cuda_mock

using namespace cuda_mock;

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return Call(__func__, [&] { CopyNow({to}, {from}, bytes); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return Call(__func__, [&] { CopyNow(OnDevice(to), OnHost(from), bytes); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return Call(__func__, [&] { CopyNow(OnHost(to), OnDevice(from), bytes); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Call(__func__, [&] { Copy(stream, {to}, {from}, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Call(__func__, [&] { Copy(stream, OnDevice(to), OnHost(from), bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Call(__func__, [&] { Copy(stream, OnHost(to), OnDevice(from), bytes); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return Call(__func__, [&] {
    const CUDA_MEMCPY2D& c = *copy;
    Copy(stream,
         EndOf2D(c.dstMemoryType, c.dstHost, c.dstDevice, c.dstXInBytes, c.dstY, c.dstPitch,
                 c.WidthInBytes),
         EndOf2D(c.srcMemoryType, c.srcHost, c.srcDevice, c.srcXInBytes, c.srcY, c.srcPitch,
                 c.WidthInBytes),
         c.WidthInBytes, c.Height);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream handle) {
  return Call(__func__, [&] {
    const StreamPtr stream = StreamOf(handle);
    if (bytes == 0) return;
    Require(Reaches(*stream->context, RegionOf(address, bytes)));
    Launch(stream, [=] {
      std::memset(Backing(RegionInUse(address, bytes, "a fill"), address), value, bytes);
    });
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                              unsigned flags) {
  return Call(__func__, [&] { WriteValue(stream, address, value, flags); });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value,
                              unsigned flags) {
  return Call(__func__, [&] { WriteValue(stream, address, value, flags); });
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value,
                             unsigned flags) {
  return Call(__func__, [&] {
    Require(flags <= CU_STREAM_WAIT_VALUE_NOR, CUDA_ERROR_NOT_SUPPORTED);
    Submit(StreamForWord<uint64_t>(stream, address), [=] { PollWord(address, value, flags); });
  });
}
