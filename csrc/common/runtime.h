// What launchers share with the bindings, which also compile where there is no CUDA toolkit.
#pragma once

#include <cstddef>

struct CUstream_st;

namespace pyops {

using Status = int;  // a cudaError_t

// Lends device memory, in stream order, for the kernels queued before the next allocation or the end of the call.
class ScratchAllocator {
 public:
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~ScratchAllocator() = default;
};

// Where a launcher queues its work. The device is current.
struct Stream {
  int device;
  CUstream_st* handle;
  ScratchAllocator* allocator;

  template <typename T>
  T* scratch(size_t count) const {
    return static_cast<T*>(allocator->allocate(sizeof(T) * count));
  }
};

}  // namespace pyops
