// Copies to a GPU through the CUDA driver, which is opened on first use: the reader builds and loads without CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace pyops::reader {

// One thread's way to a GPU: a stream, and two pinned buffers so that one is filled while the other is copied.
// It works in the device's primary context, as torch does, and belongs to the thread that made it.
// Failures throw std::runtime_error.
class Uploader {
 public:
  Uploader(int device, int64_t buffer_bytes);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  ~Uploader();

  // The buffer that no copy is reading.
  std::span<std::byte> buffer() const { return {pinned_ + next_ * buffer_bytes_, static_cast<size_t>(buffer_bytes_)}; }

  // Starts copying from `buffer()`, once the GPU has passed the CUevent `after` if that is not null.
  // The copy before it must have been waited for.
  void send(uintptr_t destination, int64_t size_bytes, void* after);
  void wait();

 private:
  void release() noexcept;

  const int64_t buffer_bytes_;
  int device_ = 0;
  void* context_ = nullptr;
  void* stream_ = nullptr;
  std::byte* pinned_ = nullptr;
  int next_ = 0;
};

}  // namespace pyops::reader
