// Reads regions of files into host or GPU memory, on a pool of threads.
//
// Requests are cut into pieces, which the threads claim in order, so all of them work on the oldest request and it
// finishes first. A piece for the host is read straight into its destination. A piece for a GPU is read into one of the
// thread's two pinned buffers while the other's copy runs. A request is done when its copies have completed, so its
// memory is then safe on every stream.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "reader/file.h"

namespace pyops::reader {

// Runs an action and returns its error, if any, to be thrown in another thread or at a safer time.
template <class Action>
std::exception_ptr attempt(Action&& action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

struct Request {
  std::shared_ptr<const File> file;
  Region region;
  uintptr_t destination;  // must stay allocated until the request is taken, or the reader is destroyed
  void* after;            // a CUevent that the GPU must pass before the destination is written, or null
};

// One thread at a time calls the methods.
class Reader {
 public:
  // Without a `device`, destinations are in host memory.
  Reader(int num_threads, int64_t piece_bytes, std::optional<int> device);
  // Drops the pieces not yet begun and waits for the rest. Nothing is written after it returns.
  ~Reader();

  void submit(Request request);

  // Removes the oldest request if it is done within `patience`, and throws its error if it failed.
  bool take(std::chrono::milliseconds patience);

 private:
  struct Job {
    Request request;
    int64_t number;
    int64_t size_bytes;
    int64_t claimed_bytes = 0;
    int64_t finished_bytes = 0;
    std::exception_ptr error;
  };
  struct Piece {
    Job* job;
    int64_t first;
    int64_t size_bytes;

    uintptr_t destination() const { return job->request.destination + first; }
    void read_into(std::span<std::byte> out) const { job->request.file->read(job->request.region, first, out); }
  };

  void read_to_host();
  void read_to_device(int device);
  std::optional<Piece> claim(bool wait);
  void finish(const Piece& piece, std::exception_ptr error);

  const int64_t piece_bytes_;
  const bool to_host_;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable job_finished_;
  std::deque<Job> jobs_;        // oldest first; a deque never moves its elements
  std::deque<Job*> unclaimed_;  // those with pieces left
  int64_t num_submitted_ = 0;
  bool closed_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace pyops::reader
