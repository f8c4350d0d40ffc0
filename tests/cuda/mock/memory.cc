// Allocations. Device addresses are mapped with no access, and a second mapping holds their data.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

using Regions = std::map<CUdeviceptr, Region>;

constexpr size_t kDeviceBytes = size_t{16} << 30;
constexpr size_t kMostPoisonedBytes = size_t{4} << 20;

struct IpcHandle {
  pid_t process;
  int file;
  uint64_t inode;
  size_t bytes;
  int device;
};

size_t PageBytes() { return getpagesize(); }
CUdeviceptr AsAddress(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
void* AsPointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }  // NOLINT

uint64_t InodeOf(int file) {
  struct stat status = {};
  fstat(file, &status);
  return status.st_ino;
}

int Reopen(pid_t process, int file) {
  const std::string path = "/proc/" + std::to_string(process) + "/fd/" + std::to_string(file);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

char* Map(size_t bytes, int protection, int file) {
  const int flags = file >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* mapping = mmap(nullptr, bytes, protection, flags, file, 0);
  if (mapping == MAP_FAILED) Fault("cannot map %zu bytes", bytes);
  return static_cast<char*>(mapping);
}

// With a file, the memory is the device's alone. A page of padding keeps its neighbours apart.
Region& AddMappedRegion(Region::Kind kind, size_t bytes, int file) {
  char* backing = Map(bytes, PROT_READ | PROT_WRITE, file);
  const CUdeviceptr start =
      AsAddress(file >= 0 ? Map(bytes + PageBytes(), PROT_NONE, -1) : backing);
  return Global<Regions>()[start] = {.kind = kind,
                                     .start = start,
                                     .bytes = bytes,
                                     .backing = backing,
                                     .context = &Current(),
                                     .device = Current().device,
                                     .portable = file < 0,
                                     .file = file,
                                     .inode = file >= 0 ? InodeOf(file) : 0};
}

CUdeviceptr Allocate(Region::Kind kind, size_t bytes) {
  Unlocked(Current());
  CheckUnsafeCall();
  Require(bytes > 0);
  Require(bytes <= kDeviceBytes, CUDA_ERROR_OUT_OF_MEMORY);
  int file = -1;
  if (kind == Region::kDevice) {
    file = memfd_create("cuda-mock", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, bytes) != 0) Fault("cannot make a file of %zu bytes", bytes);
  }
  const Region& region = AddMappedRegion(kind, bytes, file);
  std::memset(region.backing, 0xcd,
              std::min(bytes, kMostPoisonedBytes));  // New memory is not zero.
  return region.start;
}

void Unmap(const Region& region) {
  if (region.kind != Region::kRegisteredHost) munmap(region.backing, region.bytes);
  if (region.file < 0) return;
  munmap(AsPointer(region.start), region.bytes + PageBytes());
  close(region.file);
}

Region& RegionAt(CUdeviceptr start, Region::Kind kind) {
  const auto found = Global<Regions>().find(start);
  Require(found != Global<Regions>().end() && found->second.kind == kind,
          kind == Region::kRegisteredHost ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
                                          : CUDA_ERROR_INVALID_VALUE);
  return found->second;
}

void Free(CUdeviceptr start, Region::Kind kind) {
  Current();
  CheckUnsafeCall();
  Quiesce(*RegionAt(start, kind).context);
  Region& region = RegionAt(start, kind);
  if (--region.references > 0) return;
  if (kind == Region::kDevice && flock(region.file, LOCK_EX | LOCK_NB) != 0) {
    Fault("memory was freed while another process has it open by CUDA IPC");
  }
  Unmap(region);
  Global<Regions>().erase(start);
}

template <typename T>
void Answer(void* data, T value) {
  std::memcpy(data, &value, sizeof(value));
}

void AnswerAttribute(CUpointer_attribute attribute, void* data, CUdeviceptr address) {
  const Region* region = RegionOf(address);
  const bool known = region != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return Answer<void*>(data, known ? region->context : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (!known) return Answer(data, 0);
      return Answer(data, region->on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return Answer(data, known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return Answer(data, known && region->file < 0 ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return Answer(data, known ? region->id : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return Answer<unsigned>(data, known && region->kind == Region::kManaged);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return Answer<int>(data, known ? region->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return Answer(data, known ? region->start : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return Answer(data, known ? region->bytes : 0);
    default:
      Fault("pointer attribute %d is not modelled", attribute);
  }
}

}  // namespace

const Region* RegionOf(CUdeviceptr address, size_t bytes) {
  const Regions& regions = Global<Regions>();
  auto next = regions.upper_bound(address);
  Require(next == regions.end() || next->first - address >= bytes);
  if (next == regions.begin()) return nullptr;
  const Region& region = (--next)->second;
  const size_t offset = address - region.start;
  if (offset >= region.bytes) return nullptr;
  Require(bytes <= region.bytes - offset);
  return &region;
}

bool Reaches(const Context& context, const Region* region) {
  if (region == nullptr) return false;
  return region->portable || region->context == &context ||
         (region->kind == Region::kDevice && context.peers.contains(region->context));
}

bool IsPeerMemory(const Context& context, const Region& region) {
  return region.kind == Region::kImported ||
         (region.kind == Region::kDevice && region.context != &context);
}

Region RegionInUse(CUdeviceptr address, size_t bytes, const char* user) {
  const std::lock_guard lock(Mutex());
  try {
    const Region* region = RegionOf(address, bytes);
    Require(region != nullptr);
    return *region;
  } catch (CUresult) {
    Fault("illegal address: %s uses %zu bytes at %#llx, which no allocation holds", user, bytes,
          address);
  }
}

void FreeMemoryOf(const Context& context) {
  std::erase_if(Global<Regions>(), [&](const auto& entry) {
    if (entry.second.context == &context) Unmap(entry.second);
    return entry.second.context == &context;
  });
}

}  // namespace cuda_mock

using namespace cuda_mock;

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return Call(__func__, [&] { *address = Allocate(Region::kDevice, bytes); });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned flags) {
  return Call(__func__, [&] {
    Require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    *address = Allocate(Region::kManaged, bytes);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return Call(__func__, [&] {
    if (address == 0) return;
    const Region* region = RegionOf(address);
    const bool managed = region != nullptr && region->kind == Region::kManaged;
    Free(address, managed ? Region::kManaged : Region::kDevice);
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return Call(__func__, [&] { *pointer = AsPointer(Allocate(Region::kAllocatedHost, bytes)); });
}

CUresult cuMemFreeHost(void* pointer) {
  return Call(__func__, [&] { Free(AsAddress(pointer), Region::kAllocatedHost); });
}

CUresult cuMemHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return Call(__func__, [&] {
    Context& context = Unlocked(Current());
    CheckUnsafeCall();
    Require(pointer != nullptr && bytes > 0);
    const CUdeviceptr start = AsAddress(pointer);
    const auto next = Global<Regions>().lower_bound(start);
    Require(RegionOf(start) == nullptr &&
                (next == Global<Regions>().end() || next->first - start >= bytes),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    Global<Regions>()[start] = {.kind = Region::kRegisteredHost,
                                .start = start,
                                .bytes = bytes,
                                .backing = static_cast<char*>(pointer),
                                .context = &context,
                                .device = context.device,
                                .portable = (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0};
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return Call(__func__, [&] { Free(AsAddress(pointer), Region::kRegisteredHost); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned flags) {
  return Call(__func__, [&] {
    const Region* region = RegionOf(AsAddress(pointer));
    Require(flags == 0 && Reaches(Current(), region) && region->on_host());
    *address = AsAddress(pointer);
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr address) {
  return Call(__func__, [&] {
    for (unsigned i = 0; i < count; ++i) AnswerAttribute(attributes[i], data[i], address);
  });
}

CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute attribute,
                               CUdeviceptr address) {
  return Call(__func__, [&] {
    Current();
    Require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && RegionOf(address) != nullptr);
  });
}

CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, size_t bytes,
                                       CUmemRangeHandleType type, unsigned long long /*flags*/) {
  return Call(__func__, [&] {
    Current();
    Require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && bytes > 0 &&
            (address | bytes) % PageBytes() == 0);
    const Region* region = RegionOf(address, bytes - PageBytes() + 1);
    Require(region != nullptr && region->kind == Region::kDevice);
    const int file = Reopen(getpid(), region->file);
    Require(file >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    lseek(file, address - region->start, SEEK_SET);
    Answer(handle, file);
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return Call(__func__, [&] {
    Current();
    const Region* region = RegionOf(address);
    Require(region != nullptr && region->kind == Region::kDevice);
    *handle = {};
    Answer(handle, IpcHandle{getpid(), region->file, region->inode, region->bytes, region->device});
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle opaque, unsigned flags) {
  return Call(__func__, [&] {
    const Context& context = Unlocked(Current());
    CheckUnsafeCall();
    IpcHandle handle;
    std::memcpy(&handle, &opaque, sizeof(handle));
    Require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    Require(handle.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    Require(!IsSet("CUDA_MOCK_NO_PEER"), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    for (auto& [start, region] : Global<Regions>()) {
      if (region.kind != Region::kImported || region.inode != handle.inode) continue;
      if (region.context != &context) continue;
      ++region.references;
      *address = start;
      return;
    }
    const int file = Reopen(handle.process, handle.file);
    const bool alive = file >= 0 && InodeOf(file) == handle.inode;
    if (!alive && file >= 0) close(file);
    Require(alive, CUDA_ERROR_INVALID_HANDLE);
    flock(file, LOCK_SH);  // Until it is closed, so that its exporter can tell.
    Region& region = AddMappedRegion(Region::kImported, handle.bytes, file);
    region.device = handle.device;
    *address = region.start;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return Call(__func__, [&] { Free(address, Region::kImported); });
}
