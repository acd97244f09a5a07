#include "reader/uploader.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace pyops::reader {
namespace {

constexpr unsigned kStreamNonBlocking = 1;  // CU_STREAM_NON_BLOCKING: no implicit order with the default stream
constexpr int kCaptureModeRelaxed = 2;      // CU_STREAM_CAPTURE_MODE_RELAXED

void* find_symbol(const char* name) {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);  // never closed
  void* symbol = library ? ::dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("the CUDA driver is not usable: ") + ::dlerror());
  return symbol;
}

// A function of the driver API, which returns a CUresult.
template <class... Args>
struct Function {
  const char* name;
  int (*unchecked)(Args...) = reinterpret_cast<int (*)(Args...)>(find_symbol(name));

  void operator()(Args... args) const {
    if (const int status = unchecked(args...)) {
      const char* text = nullptr;
      Function<int, const char**>{"cuGetErrorString"}.unchecked(status, &text);
      throw std::runtime_error(std::string(name) + " failed: " + (text ? text : std::to_string(status)));
    }
  }
};

// The signatures are those of cuda.h, with void* for its opaque handles.
struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<int> release_context{"cuDevicePrimaryCtxRelease_v2"};
  Function<void*> set_context{"cuCtxSetCurrent"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<void**, size_t, unsigned> allocate_pinned{"cuMemHostAlloc"};
  Function<void*> free_pinned{"cuMemFreeHost"};
  Function<void**, unsigned> create_stream{"cuStreamCreate"};
  Function<void*> destroy_stream{"cuStreamDestroy_v2"};
  Function<void*, void*, unsigned> wait_for_event{"cuStreamWaitEvent"};
  Function<unsigned long long, const void*, size_t, void*> copy_to_device{"cuMemcpyHtoDAsync_v2"};
  Function<void*> synchronize{"cuStreamSynchronize"};
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

Uploader::Uploader(int device, int64_t buffer_bytes) : buffer_bytes_(buffer_bytes) {
  // A handle is kept only once its call has succeeded, so that `release` undoes exactly what was done.
  void* handle = nullptr;
  try {
    driver().init(0);
    driver().get_device(&device_, device);
    driver().retain_context(&handle, device_);
    context_ = handle;
    driver().set_context(context_);
    int mode = kCaptureModeRelaxed;  // Or this thread's calls would spoil a graph that another is capturing.
    driver().exchange_capture_mode(&mode);
    driver().create_stream(&handle, kStreamNonBlocking);
    stream_ = handle;
    driver().allocate_pinned(&handle, 2 * buffer_bytes, 0);
    pinned_ = static_cast<std::byte*>(handle);
  } catch (...) {
    release();
    throw;
  }
}

Uploader::~Uploader() { release(); }

void Uploader::send(uintptr_t destination, int64_t size_bytes, void* after) {
  if (after) driver().wait_for_event(stream_, after, 0);
  driver().copy_to_device(destination, buffer().data(), size_bytes, stream_);
  next_ ^= 1;
}

void Uploader::wait() { driver().synchronize(stream_); }

void Uploader::release() noexcept {
  if (stream_) {
    driver().synchronize.unchecked(stream_);
    driver().destroy_stream.unchecked(stream_);
  }
  if (pinned_) driver().free_pinned.unchecked(pinned_);
  if (context_) driver().release_context.unchecked(device_);
}

}  // namespace pyops::reader
