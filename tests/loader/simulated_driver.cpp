// A stand-in for libcuda.so.1, whose "GPU" is host memory. It is as unhelpful as the real one may be: a copy happens
// only when its stream is synchronised, so a buffer that is reused early, or a request reported early, gives wrong
// bytes.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace {

struct Operation {
  const std::atomic<int>* event;  // waits until this is not 0; or, without one, copies
  void* destination;
  const void* source;
  size_t size;
};
using Stream = std::vector<Operation>;

constexpr int kInvalidValue = 1, kInvalidContext = 201, kInvalidDevice = 101, kInjected = 999;
constexpr int kRelaxed = 2, kForbiddenDuringCapture = 900;

std::mutex mutex;
std::map<const char*, size_t> pinned;
std::string failing_function;
int calls_before_failure;
int context;
thread_local void* current_context;
thread_local int capture_mode;

}  // namespace

extern "C" {

std::atomic<int> live_objects;
std::atomic<long> pinned_bytes_ever;

void fail_call(const char* function, int after_calls) {
  const std::lock_guard lock(mutex);
  failing_function = function;
  calls_before_failure = after_calls;
}

static int status(const char* function, bool needs_context = true) {
  const std::lock_guard lock(mutex);
  if (needs_context && current_context != &context) return kInvalidContext;
  return failing_function == function && calls_before_failure-- == 0 ? kInjected : 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kInjected ? "injected failure" : error == kInvalidDevice ? "invalid device ordinal" : "misuse";
  return 0;
}

int cuInit(unsigned flags) { return flags ? kInvalidValue : status(__func__, false); }

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal == 1 ? status(__func__, false) : kInvalidDevice;
}

int cuDevicePrimaryCtxRetain(void** out, int device) {
  if (const int error = device == 1 ? status(__func__, false) : kInvalidDevice) return error;
  *out = &context;
  ++live_objects;
  return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  live_objects -= device == 1;
  return 0;
}

int cuCtxSetCurrent(void* chosen) {
  current_context = chosen;
  return status(__func__);
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return status(__func__);
}

// As if another thread were always capturing a graph.
int cuMemHostAlloc(void** out, size_t size, unsigned) {
  if (const int error = capture_mode == kRelaxed ? status(__func__) : kForbiddenDuringCapture) return error;
  const std::lock_guard lock(mutex);
  *out = std::malloc(size);
  pinned[static_cast<const char*>(*out)] = size;
  pinned_bytes_ever += size;
  ++live_objects;
  return 0;
}

int cuMemFreeHost(void* memory) {
  const std::lock_guard lock(mutex);
  live_objects -= pinned.erase(static_cast<const char*>(memory));
  std::free(memory);
  return 0;
}

int cuStreamCreate(Stream** out, unsigned flags) {
  if (const int error = flags == 1 ? status(__func__) : kInvalidValue) return error;
  *out = new Stream;
  ++live_objects;
  return 0;
}

int cuStreamDestroy_v2(Stream* stream) {
  live_objects -= stream->empty();
  delete stream;
  return 0;
}

int cuStreamWaitEvent(Stream* stream, const std::atomic<int>* event, unsigned) {
  if (const int error = status(__func__)) return error;
  stream->push_back({event, nullptr, nullptr, 0});
  return 0;
}

int cuMemcpyHtoDAsync_v2(unsigned long long destination, const char* source, size_t size, Stream* stream) {
  if (const int error = status(__func__)) return error;
  const std::lock_guard lock(mutex);
  auto block = pinned.upper_bound(source);
  if (block == pinned.begin() || (--block, source + size > block->first + block->second)) return kInvalidValue;
  stream->push_back({nullptr, reinterpret_cast<void*>(destination), source, size});
  return 0;
}

int cuStreamSynchronize(Stream* stream) {
  for (const Operation& operation : *stream) {
    while (operation.event && !*operation.event) std::this_thread::yield();
    if (!operation.event) std::memcpy(operation.destination, operation.source, operation.size);
  }
  stream->clear();
  return status(__func__);
}

}  // extern "C"
