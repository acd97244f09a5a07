#include "reader/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

namespace pyops::reader {
namespace {

// A system call costs about as much as copying a page. Runs this short, less than a page apart, are therefore read
// together with the gaps between them, and picked out of a scratch buffer.
constexpr int64_t kShortRunBytes = 128;
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kScratchBytes = 64 << 10;

constexpr int64_t kHugePageBytes = 2 << 20;
constexpr int64_t kMinDirectBytes = 256 << 10;  // A shorter read gains more from the kernel's read-ahead.

// A direct read's offset, length and address are multiples of the disk's block, which a tensor's seldom are.
struct alignas(kHugePageBytes) DirectBuffer {
  DirectBuffer() { prefer_huge_pages(reinterpret_cast<uintptr_t>(bytes), sizeof bytes); }
  std::byte bytes[2 * kHugePageBytes];
};

int64_t round_up(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

bool has_close_short_runs(const Region& region) {
  return !region.axes.empty() && region.run_bytes < kShortRunBytes && region.axes.back().stride_bytes < kPageBytes;
}

}  // namespace

void prefer_huge_pages(uintptr_t address, int64_t size_bytes) {
  const int64_t begin = round_up(address, kHugePageBytes);
  const int64_t end = (address + size_bytes) / kHugePageBytes * kHugePageBytes;
  if (begin < end) ::madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

int64_t Region::size_bytes() const {
  int64_t size = run_bytes;
  for (const Axis& axis : axes) size *= axis.count;
  return size;
}

int64_t Region::run_offset(int64_t run) const {
  int64_t position = offset;
  for (auto axis = axes.rbegin(); axis != axes.rend(); run /= axis->count, ++axis) {
    position += run % axis->count * axis->stride_bytes;
  }
  return position;
}

File::File(const std::string& path, bool direct) : descriptor_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  if (direct) direct_descriptor_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
}

File::~File() {
  ::close(descriptor_);
  if (direct_descriptor_ >= 0) ::close(direct_descriptor_);
}

void File::read(const Region& region, int64_t first, std::span<std::byte> out) const {
  const int64_t run_bytes = region.run_bytes;
  std::array<std::byte, kScratchBytes> scratch;

  for (int64_t done = 0; done < std::ssize(out);) {
    const int64_t run = (first + done) / run_bytes;
    const int64_t skipped = (first + done) % run_bytes;  // `out` may begin and end inside a run
    const int64_t left = std::ssize(out) - done;

    if (has_close_short_runs(region) && skipped == 0 && left >= run_bytes) {
      const auto [count, stride] = region.axes.back();
      const int64_t runs = std::min({count - run % count, left / run_bytes, kScratchBytes / stride});
      read_exactly(region.run_offset(run), scratch.data(), (runs - 1) * stride + run_bytes);
      for (int64_t i = 0; i < runs; ++i, done += run_bytes) std::memcpy(&out[done], &scratch[i * stride], run_bytes);
    } else {
      const int64_t size = std::min(run_bytes - skipped, left);
      read_exactly(region.run_offset(run) + skipped, &out[done], size);
      done += size;
    }
  }
}

void File::read_exactly(int64_t offset, std::byte* out, int64_t size_bytes) const {
  for (int64_t done = read_direct(offset, out, size_bytes); done < size_bytes;) {
    const ssize_t got = ::pread(descriptor_, out + done, size_bytes - done, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      throw EndOfFile("there is no byte " + std::to_string(offset + done));
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category());
    }
  }
}

// Returns how many bytes it read. After any failure, an ordinary read takes over, and reports it if it lasts.
int64_t File::read_direct(int64_t offset, std::byte* out, int64_t size_bytes) const {
  if (direct_descriptor_ < 0 || size_bytes < kMinDirectBytes) return 0;
  thread_local const auto buffer = std::make_unique<DirectBuffer>();
  int64_t done = 0;
  while (done < size_bytes) {
    const int64_t lead = (offset + done) % kPageBytes;
    const int64_t length = std::min(round_up(lead + size_bytes - done, kPageBytes), std::ssize(buffer->bytes));
    const int64_t got = ::pread(direct_descriptor_, buffer->bytes, length, offset + done - lead) - lead;
    if (got <= 0) break;
    const int64_t size = std::min(got, size_bytes - done);
    std::memcpy(out + done, buffer->bytes + lead, size);
    done += size;
  }
  return done;
}

}  // namespace pyops::reader
