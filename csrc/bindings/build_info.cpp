// What this library was compiled for, read through ctypes. Both strings are empty in a build without CUDA.

#ifndef PYOPS_WITH_CUDA
#define PYOPS_ARCHITECTURES ""
#define PYOPS_CUDA_VERSION ""
#endif

extern "C" {
[[gnu::visibility("default")]] const char* pyops_architectures = PYOPS_ARCHITECTURES;
[[gnu::visibility("default")]] const char* pyops_cuda_version = PYOPS_CUDA_VERSION;
}
