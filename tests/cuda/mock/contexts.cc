// What every call checks, and devices and their primary contexts.
#include <pthread.h>
#include <sys/prctl.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

#include "cuda/mock/state.h"

namespace cuda_mock {
namespace {

struct Calls {
  std::map<std::string, uint64_t, std::less<>> counts;
  std::string failure;  // CUDA_MOCK_FAIL, as last seen.
  int calls_to_failure = 0;
};

using Contexts = std::deque<Context>;

bool initialised = false;
bool forked = false;

// A plain array, since programs call the driver after their thread's destructors have run.
constexpr int kDeepestStack = 64;
thread_local Context* context_stack[kDeepestStack];
thread_local int stack_depth = 0;

int NumberIn(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atoi(text) : otherwise;
}

void FailIfAsked(std::string_view name) {
  Calls& calls = Global<Calls>();
  const char* text = std::getenv("CUDA_MOCK_FAIL");
  const std::string_view failure = text != nullptr ? text : "";
  const size_t colon = failure.find(':');
  if (failure != calls.failure) {
    if (!failure.empty() && colon == failure.npos) Fault("CUDA_MOCK_FAIL takes name:N");
    calls.failure = failure;
    calls.calls_to_failure = failure.empty() ? 0 : std::atoi(&failure[colon] + 1);
  }
  if (name == failure.substr(0, colon)) Require(--calls.calls_to_failure != 0, CUDA_ERROR_UNKNOWN);
}

Context& PrimaryContext(CUdevice device) {
  Require(device >= 0 && device < Global<Options>().devices, CUDA_ERROR_INVALID_DEVICE);
  return Global<Contexts>()[device];
}

int Attribute(CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    case CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
      return 0;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 2;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return device + 1;
    default:
      Fault("device attribute %d is not modelled", attribute);
  }
}

}  // namespace

void Fault(const char* format, ...) {
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "CUDA mock: %s\n", text);
  std::abort();
}

bool IsSet(const char* variable) { return NumberIn(variable, 0) == 1; }

uint64_t NewId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

uint64_t ThreadId() {
  thread_local const uint64_t id = NewId();
  return id;
}

void CheckCaller(const char* function) {
  char name[16] = {};
  prctl(PR_GET_NAME, name);
  if (name == std::string_view("hccl-engine") || name == std::string_view("hccl-control")) {
    Fault("%s was called from the thread %s", function, name);
  }
  Require(!forked, CUDA_ERROR_NOT_INITIALIZED);
  Require(!OnLaneThread(), CUDA_ERROR_NOT_PERMITTED);
}

void BeginCall(const char* function) {
  std::string_view name = function;
  name = name.substr(0, name.find('_'));
  ++Global<Calls>().counts[std::string(name)];
  FailIfAsked(name);
  Require(initialised || name == "cuInit", CUDA_ERROR_NOT_INITIALIZED);
}

Context& ContextOf(CUcontext handle) {
  for (Context& context : Global<Contexts>()) {
    if (reinterpret_cast<CUcontext>(&context) != handle) continue;
    Require(context.references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return context;
  }
  throw CUDA_ERROR_INVALID_CONTEXT;
}

Context& Current() {
  Require(stack_depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  return ContextOf(reinterpret_cast<CUcontext>(context_stack[stack_depth - 1]));
}

Context& Unlocked(Context& context) {
  while (context.locked) Wait(context.unlocked);
  return context;
}

void Drain(const Context& context) {
  std::vector<OperationPtr> pending;
  for (const StreamPtr& stream : context.streams) pending.push_back(stream->last);
  for (const OperationPtr& operation : pending) Await(operation);
}

void Quiesce(Context& context) {
  Unlocked(context).locked = true;
  Drain(context);
  context.locked = false;
  context.unlocked.notify_all();
}

}  // namespace cuda_mock

using namespace cuda_mock;

uint64_t cudaMockCount(const char* name) {
  const std::lock_guard lock(Mutex());
  return Global<Calls>().counts[name];
}

CUresult cuInit(unsigned flags) {
  return Call(__func__, [&] {
    Require(flags == 0);
    if (initialised) return;
    Options& options = Global<Options>();
    options = {.devices = NumberIn("CUDA_MOCK_DEVICES", 2),
               .queue_depth = NumberIn("CUDA_MOCK_QUEUE_DEPTH", 1024),
               .one_queue = IsSet("CUDA_DEVICE_MAX_CONNECTIONS"),
               .launches_block = IsSet("CUDA_LAUNCH_BLOCKING")};
    if (options.queue_depth < 1) Fault("CUDA_MOCK_QUEUE_DEPTH must be positive");
    Require(options.devices > 0, CUDA_ERROR_NO_DEVICE);
    for (int i = 0; i < options.devices; ++i) Global<Contexts>().emplace_back().device = i;
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    initialised = true;
  });
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  switch (error) {
#define CUDA_MOCK_NAME(name) \
  case CUDA_ERROR_##name:    \
    *text = #name;           \
    break;
    CUDA_MOCK_NAME(CAPTURED_EVENT)
    CUDA_MOCK_NAME(CONTEXT_IS_DESTROYED)
    CUDA_MOCK_NAME(HOST_MEMORY_ALREADY_REGISTERED)
    CUDA_MOCK_NAME(INVALID_CONTEXT)
    CUDA_MOCK_NAME(INVALID_DEVICE)
    CUDA_MOCK_NAME(INVALID_HANDLE)
    CUDA_MOCK_NAME(INVALID_VALUE)
    CUDA_MOCK_NAME(NO_DEVICE)
    CUDA_MOCK_NAME(NOT_INITIALIZED)
    CUDA_MOCK_NAME(NOT_PERMITTED)
    CUDA_MOCK_NAME(OUT_OF_MEMORY)
    CUDA_MOCK_NAME(PEER_ACCESS_UNSUPPORTED)
    CUDA_MOCK_NAME(STREAM_CAPTURE_IMPLICIT)
    CUDA_MOCK_NAME(STREAM_CAPTURE_INVALIDATED)
    CUDA_MOCK_NAME(STREAM_CAPTURE_ISOLATION)
    CUDA_MOCK_NAME(STREAM_CAPTURE_UNJOINED)
    CUDA_MOCK_NAME(STREAM_CAPTURE_UNSUPPORTED)
#undef CUDA_MOCK_NAME
    default:
      *text = "an error in the mock";
  }
  Call(__func__, [] {});  // It needs no initialisation, so only the check of the thread matters.
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return Call(__func__, [&] { *count = Global<Options>().devices; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Call(__func__, [&] { *device = PrimaryContext(ordinal).device; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return Call(__func__, [&] {
    std::snprintf(name, length, "Test mock of a GPU %d", PrimaryContext(device).device);
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  return Call(__func__, [&] {
    std::snprintf(text, length, "0000:%02X:00.0",
                  Attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, PrimaryContext(device).device));
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return Call(__func__, [&] { *value = Attribute(attribute, PrimaryContext(device).device); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return Call(__func__, [&] {
    Context& context = PrimaryContext(device);
    if (context.references++ == 0) context.id = NewId();
    *handle = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Call(__func__, [&] {
    Context& context = PrimaryContext(device);
    Require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (context.references == 1) Quiesce(context);
    if (--context.references > 0) return;
    FreeMemoryOf(context);
    context.peers.clear();
    for (Context& other : Global<Contexts>()) other.peers.erase(&context);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return Call(__func__, [&] {
    *active = PrimaryContext(device).references > 0;
    *flags = 0;
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return Call(__func__, [&] {
    Context* context = handle != nullptr ? &ContextOf(handle) : nullptr;
    if (stack_depth > 0) --stack_depth;
    if (context != nullptr) context_stack[stack_depth++] = context;
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return Call(__func__, [&] {
    *handle =
        stack_depth > 0 ? reinterpret_cast<CUcontext>(context_stack[stack_depth - 1]) : nullptr;
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return Call(__func__, [&] {
    if (stack_depth == kDeepestStack) Fault("contexts are pushed and never popped");
    Context& context = ContextOf(handle);
    context_stack[stack_depth++] = &context;
  });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return Call(__func__, [&] {
    Require(stack_depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    --stack_depth;
    if (handle != nullptr) *handle = reinterpret_cast<CUcontext>(context_stack[stack_depth]);
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Call(__func__, [&] { *device = Current().device; });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return Call(__func__, [&] { *id = (handle != nullptr ? ContextOf(handle) : Current()).id; });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  return Call(__func__, [&] {
    const Context& peer = ContextOf(handle);
    Require(flags == 0);
    Require(&peer != &Current() && !IsSet("CUDA_MOCK_NO_PEER"), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    Require(Unlocked(Current()).peers.insert(&peer).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

CUresult cuCtxSynchronize() {
  return Call(__func__, [&] {
    for (const StreamPtr& stream : Current().streams) {
      if (stream->capture) Invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    CheckUnsafeCall();
    Drain(Current());
  });
}
