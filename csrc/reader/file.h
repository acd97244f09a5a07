// Positional reads of a strided part of a file. Nothing is mapped, so a file that shrinks is an error and not a signal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace pyops::reader {

// Page faults take most of the time of reading into fresh memory, and huge pages make them 512 times rarer.
void prefer_huge_pages(uintptr_t address, int64_t size_bytes);

// The bytes of a tensor or of a slice of one: runs of adjacent bytes, at the points of a grid. They are read into
// dense memory, in row-major order.
struct Region {
  struct Axis {
    int64_t count;
    int64_t stride_bytes;
  };

  int64_t offset;  // of the first run
  int64_t run_bytes;
  std::vector<Axis> axes;  // outermost first; none for a single run

  int64_t size_bytes() const;
  int64_t run_offset(int64_t run) const;
};

struct EndOfFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Any number of threads may read at once. Failures throw std::system_error or EndOfFile.
class File {
 public:
  // With `direct`, long runs bypass the page cache, where the file system allows that.
  File(const std::string& path, bool direct);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // Fills `out` with the region's bytes from the `first` on.
  void read(const Region& region, int64_t first, std::span<std::byte> out) const;

 private:
  void read_exactly(int64_t offset, std::byte* out, int64_t size_bytes) const;
  int64_t read_direct(int64_t offset, std::byte* out, int64_t size_bytes) const;

  int descriptor_;
  int direct_descriptor_ = -1;
};

}  // namespace pyops::reader
