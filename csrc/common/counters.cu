#include <map>
#include <mutex>
#include <vector>

#include "common/counters.h"
#include "common/launch.cuh"

namespace pyops {
namespace {

constexpr int kSetsPerSlab = 256;

// An eager stream is named by its id alone; a captured one by the capture's id and its handle.
struct Owner {
  int device;
  unsigned long long id;
  cudaStream_t captured_stream;
  bool captured;

  auto operator<=>(const Owner&) const = default;
};

// The lock is never held across a CUDA call, because the driver's own thread takes it to return a graph's set.
struct Pool {
  std::mutex mutex;
  std::map<Owner, uint32_t*> lent;
  std::vector<uint32_t*> spare[kMaxDevices];
};

Pool& pool() {
  static Pool& instance = *new Pool;  // graphs may outlive static destructors
  return instance;
}

// Allocates and clears on a stream of its own, so that a capture in progress neither fails nor records it.
Status allocate_slab(uint32_t** slab) {
  constexpr size_t kBytes = kSetsPerSlab * kNumCounters * sizeof(uint32_t);
  struct Aside {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaStream_t stream = nullptr;
    Aside() { cudaThreadExchangeStreamCaptureMode(&mode); }
    ~Aside() {
      if (stream) cudaStreamDestroy(stream);
      cudaThreadExchangeStreamCaptureMode(&mode);
    }
  } aside;
  PYOPS_TRY(cudaStreamCreateWithFlags(&aside.stream, cudaStreamNonBlocking));
  PYOPS_TRY(cudaMalloc(slab, kBytes));
  PYOPS_TRY(cudaMemsetAsync(*slab, 0, kBytes, aside.stream));
  return cudaStreamSynchronize(aside.stream);
}

// Returns the owner's set when the graph and all its instances are destroyed, and their launches have finished.
Status return_with(cudaGraph_t graph, const Owner& owner) {
  const cudaHostFn_t give_back = [](void* pointer) {
    const auto* owner = static_cast<const Owner*>(pointer);
    const std::lock_guard lock(pool().mutex);
    pool().spare[owner->device].push_back(pool().lent.extract(*owner).mapped());
    delete owner;
  };
  cudaUserObject_t object;
  PYOPS_TRY(cudaUserObjectCreate(&object, new Owner(owner), give_back, 1, cudaUserObjectNoDestructorSync));
  return cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
}

}  // namespace

Status find_counters(Stream stream, uint32_t** counters) {
  Owner owner{.device = stream.device};
  cudaStreamCaptureStatus capture;
  cudaGraph_t graph = nullptr;
  PYOPS_TRY(cudaStreamGetCaptureInfo(stream.handle, &capture, &owner.id, &graph));
  owner.captured = capture != cudaStreamCaptureStatusNone;
  if (owner.captured) {
    owner.captured_stream = stream.handle;
  } else {
    PYOPS_TRY(cudaStreamGetId(stream.handle, &owner.id));
  }

  std::unique_lock lock(pool().mutex);
  std::vector<uint32_t*>& spare = pool().spare[stream.device];
  if (const auto found = pool().lent.find(owner); found != pool().lent.end()) {
    *counters = found->second;
    return cudaSuccess;
  }
  if (spare.empty()) {
    lock.unlock();
    uint32_t* slab;
    PYOPS_TRY(allocate_slab(&slab));
    lock.lock();
    for (int set = 0; set < kSetsPerSlab; ++set) spare.push_back(slab + set * kNumCounters);
  }
  const auto [entry, is_new] = pool().lent.emplace(owner, spare.back());  // another thread may have come first
  if (is_new) spare.pop_back();
  *counters = entry->second;
  lock.unlock();
  return is_new && owner.captured ? return_with(graph, owner) : cudaSuccess;
}

}  // namespace pyops
