// pyops.loader._reader. Its types and meanings are in _reader.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "reader/reader.h"

namespace py = pybind11;

namespace pyops::reader {
namespace {

constexpr std::chrono::milliseconds kSignalCheckInterval{20};

// Python ends a daemon thread that asks for the GIL at exit by unwinding its stack. From gil_scoped_release's
// destructor that would abort the process, so the GIL is taken back by a plain call.
template <class Action>
void without_gil(Action&& action) {
  PyThreadState* state = PyEval_SaveThread();
  const std::exception_ptr error = attempt(action);
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

// Holds each destination's owner for as long as a thread may write to it, whatever happens in Python.
class PythonReader {
 public:
  PythonReader(int num_threads, int64_t piece_bytes, std::optional<int> device)
      : reader_(std::make_unique<Reader>(num_threads, piece_bytes, device)) {}
  ~PythonReader() { abandon_if_forked(); }

  void submit(py::object owner, std::shared_ptr<File> file, int64_t offset, int64_t run_bytes,
              const std::vector<std::pair<int64_t, int64_t>>& axes, uintptr_t destination, uintptr_t after) {
    Region region{.offset = offset, .run_bytes = run_bytes};
    for (const auto& [count, stride_bytes] : axes) region.axes.push_back({count, stride_bytes});
    Reader& reader = open_reader();
    owners_.push_back(std::move(owner));
    reader.submit({std::move(file), std::move(region), destination, reinterpret_cast<void*>(after)});
  }

  void take() {
    Reader& reader = open_reader();
    for (bool done = false; !done;) {
      if (PyErr_CheckSignals()) throw py::error_already_set();
      without_gil([&] { done = reader.take(kSignalCheckInterval); });
    }
    owners_.pop_front();
  }

  void close() {
    abandon_if_forked();
    without_gil([reader = std::move(reader_)]() mutable { reader.reset(); });
    owners_.clear();
  }

 private:
  // A forked child has the reader's memory but none of its threads, so it can neither use nor join them.
  void abandon_if_forked() {
    if (::getpid() != process_) static_cast<void>(reader_.release());
  }

  Reader& open_reader() {
    abandon_if_forked();
    if (!reader_) throw std::runtime_error("a weight stream cannot go on once it is closed, nor in a forked process");
    return *reader_;
  }

  const pid_t process_ = ::getpid();
  std::deque<py::object> owners_;
  std::unique_ptr<Reader> reader_;  // last, so that it is destroyed first
};

std::shared_ptr<File> open_file(const std::string& path, bool direct) {
  std::shared_ptr<File> file;
  without_gil([&] { file = std::make_shared<File>(path, direct); });
  return file;
}

void translate(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const EndOfFile& end) {
    PyErr_SetString(PyExc_EOFError, end.what());
  } catch (const std::system_error& failure) {
    errno = failure.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace

PYBIND11_MODULE(_reader, module) {
  py::register_local_exception_translator(translate);
  py::class_<File, std::shared_ptr<File>>(module, "File")
      .def(py::init(&open_file), py::arg("path"), py::arg("direct") = false);
  py::class_<PythonReader>(module, "Reader")
      .def(py::init<int, int64_t, std::optional<int>>())
      .def("submit", &PythonReader::submit)
      .def("take", &PythonReader::take)
      .def("close", &PythonReader::close);
}

}  // namespace pyops::reader
