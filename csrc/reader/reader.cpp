#include "reader/reader.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "reader/uploader.h"

namespace pyops::reader {

Reader::Reader(int num_threads, int64_t piece_bytes, std::optional<int> device)
    : piece_bytes_(piece_bytes), to_host_(!device) {
  if (num_threads < 1 || piece_bytes < 1) throw std::invalid_argument("num_threads and piece_bytes must be positive");
  try {
    for (int i = 0; i < num_threads; ++i) {
      threads_.emplace_back([this, device] { device ? read_to_device(*device) : read_to_host(); });
      ::pthread_setname_np(threads_.back().native_handle(), "pyops-reader");
    }
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;  // Under a limit on threads, those that started do the work.
  }
}

Reader::~Reader() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  work_arrived_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Reader::submit(Request request) {
  const int64_t size_bytes = request.region.size_bytes();
  if (to_host_) prefer_huge_pages(request.destination, size_bytes);
  {
    const std::lock_guard lock(mutex_);
    Job& job =
        jobs_.emplace_back(Job{.request = std::move(request), .number = num_submitted_++, .size_bytes = size_bytes});
    if (size_bytes == 0) return;
    unclaimed_.push_back(&job);
  }
  size_bytes > piece_bytes_ ? work_arrived_.notify_all() : work_arrived_.notify_one();
}

bool Reader::take(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  if (jobs_.empty()) throw std::logic_error("there is no request to take");
  const Job& job = jobs_.front();
  if (!job_finished_.wait_for(lock, patience, [&] { return job.finished_bytes == job.size_bytes; })) return false;
  const std::exception_ptr error = job.error;
  jobs_.pop_front();
  if (error) std::rethrow_exception(error);
  return true;
}

void Reader::read_to_host() {
  while (const std::optional<Piece> piece = claim(/*wait=*/true)) {
    const std::span out(reinterpret_cast<std::byte*>(piece->destination()), piece->size_bytes);
    finish(*piece, attempt([&] { piece->read_into(out); }));
  }
}

void Reader::read_to_device(int device) {
  std::optional<Uploader> uploader;  // made on first use, since pinning memory is slow
  std::optional<Piece> copying;
  int64_t awaited = -1;  // the job whose event the uploader's stream last waited for
  for (;;) {
    // A thread with a copy under way must not sleep: the caller may be waiting for it.
    const std::optional<Piece> piece = claim(/*wait=*/!copying);
    if (!piece && !copying) return;

    std::exception_ptr error;
    if (piece) {
      error = attempt([&] {
        if (!uploader) uploader.emplace(device, piece_bytes_);
        piece->read_into(uploader->buffer().first(piece->size_bytes));
      });
    }
    if (copying) finish(*std::exchange(copying, std::nullopt), attempt([&] { uploader->wait(); }));
    if (!piece) continue;

    if (!error) {
      error = attempt([&] {  // The threads take turns at the driver, so each call that is saved counts.
        const Job& job = *piece->job;
        uploader->send(piece->destination(), piece->size_bytes, job.number == awaited ? nullptr : job.request.after);
        awaited = job.number;
      });
    }
    if (error) {
      finish(*piece, std::move(error));
    } else {
      copying = piece;
    }
  }
}

std::optional<Reader::Piece> Reader::claim(bool wait) {
  std::unique_lock lock(mutex_);
  if (wait) work_arrived_.wait(lock, [&] { return closed_ || !unclaimed_.empty(); });
  if (closed_ || unclaimed_.empty()) return std::nullopt;

  // Pieces end at aligned addresses, so that in host memory no two threads fault on one huge page.
  Job& job = *unclaimed_.front();
  const int64_t to_boundary = piece_bytes_ - (job.request.destination + job.claimed_bytes) % piece_bytes_;
  const int64_t left = job.size_bytes - job.claimed_bytes;
  const Piece piece{&job, job.claimed_bytes, job.size_bytes <= piece_bytes_ ? left : std::min(left, to_boundary)};
  job.claimed_bytes += piece.size_bytes;
  if (job.claimed_bytes == job.size_bytes) unclaimed_.pop_front();
  return piece;
}

void Reader::finish(const Piece& piece, std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  Job& job = *piece.job;
  if (!job.error) job.error = std::move(error);
  job.finished_bytes += piece.size_bytes;
  if (job.finished_bytes == job.size_bytes && &job == &jobs_.front()) job_finished_.notify_one();
}

}  // namespace pyops::reader
