cmake_minimum_required(VERSION 3.26)
project(pyops LANGUAGES CXX)

set(TORCH_DIR "" CACHE PATH "The installed torch package, for its stable headers")
option(PYOPS_CUDA "Compile the CUDA kernels if nvcc is found" ON)
option(PYOPS_STRICT "Fail without nvcc, on a warning, on a register spill and on serialised wgmma" OFF)

if(NOT EXISTS "${TORCH_DIR}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "pyops needs the headers of torch 2.10 or later; found none under '${TORCH_DIR}'")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)  # torch is already loaded when this library is
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PYOPS_STRICT})

# ccache, unless a launcher is named. Its default mode would preprocess a kernel for only one architecture, and miss
# an edit to another's branch; depend mode hashes the files whole. The other settings let checkouts share objects.
find_program(CCACHE ccache)
foreach(launcher CMAKE_CXX_COMPILER_LAUNCHER CMAKE_CUDA_COMPILER_LAUNCHER)
  if(CCACHE AND NOT DEFINED ${launcher} AND NOT DEFINED ENV{${launcher}})
    set(${launcher} env CCACHE_DEPEND=1 CCACHE_COMPILERCHECK=content "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
  endif()
endforeach()

# Schemas and argument checks, which the CPU path uses too.
add_library(pyops SHARED
  csrc/bindings/argument.cpp
  csrc/bindings/attention.cpp
  csrc/bindings/attention_backward.cpp
  csrc/bindings/build_info.cpp
  csrc/bindings/experts.cpp
  csrc/bindings/experts_backward.cpp
  csrc/bindings/gemv.cpp
  csrc/bindings/kv_cache.cpp
  csrc/bindings/merge_attention.cpp
  csrc/bindings/norm.cpp
  csrc/bindings/rope_append_kv.cpp
  csrc/bindings/routing.cpp
  csrc/bindings/sampling.cpp)
target_include_directories(pyops PRIVATE csrc)
target_include_directories(pyops SYSTEM PRIVATE "${TORCH_DIR}/include")
target_compile_definitions(pyops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(pyops PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_directories(pyops PRIVATE "${TORCH_DIR}/lib")
# libtorch defines no symbol itself, but brings in libtorch_cuda wherever torch has one.
target_link_libraries(pyops PRIVATE -Wl,--no-as-needed torch torch_cpu -Wl,--as-needed -Wl,--exclude-libs,ALL)

# The loader's reader: a Python module, with no torch and no CUDA toolkit.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
pybind11_add_module(_reader MODULE NO_EXTRAS
  csrc/reader/file.cpp
  csrc/reader/module.cpp
  csrc/reader/reader.cpp
  csrc/reader/uploader.cpp)
target_include_directories(_reader PRIVATE csrc)
target_compile_options(_reader PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_reader PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(PYOPS_CUDA)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CMAKE_SYSTEM_PATH)
endif()
if(NOT PYOPS_CUDA OR NOT CMAKE_CUDA_COMPILER)
  if(PYOPS_CUDA AND PYOPS_STRICT)
    message(FATAL_ERROR "nvcc was not found: put it on PATH or set CUDA_HOME")
  endif()
  message(STATUS "Building pyops for the CPU only")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # the flags below name them
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

string(STRIP "$ENV{TORCH_CUDA_ARCH_LIST}" requested)
if(requested STREQUAL "")
  set(requested 8.0 9.0a 10.0 12.0+PTX)
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)  # the first to know Blackwell
    set(requested 8.0+PTX 9.0a)
  endif()
endif()
include(cmake/architectures.cmake)
pyops_parse_architectures("${requested}" architectures architecture_flags)
list(JOIN architectures " " architectures)
message(STATUS "Building pyops with CUDA ${CUDAToolkit_VERSION} for: ${architectures}")

# Kernels and launchers: no torch.
add_library(kernels OBJECT
  csrc/attention/attention.cu
  csrc/attention/backward/backward.cu
  csrc/attention/decode/decode.cu
  csrc/attention/prefill/prefill.cu
  csrc/attention/merge_attention.cu
  csrc/attention/rope_append_kv.cu
  csrc/common/counters.cu
  csrc/experts/backward/backward.cu
  csrc/experts/experts.cu
  csrc/experts/grouped_gemv.cu
  csrc/experts/grouped_gemm.cu
  csrc/gemm/gemv.cu
  csrc/gemm/qkv_gemv.cu
  csrc/routing/route.cu
  csrc/routing/route_split_experts.cu
  csrc/routing/route_streaming.cu
  csrc/routing/sort_routing.cu
  csrc/routing/topk_route.cu
  csrc/routing/topk_scored.cu
  csrc/sampling/sample.cu
  csrc/norm/rms_norm.cu)
target_include_directories(kernels PRIVATE csrc)
target_compile_options(kernels PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
# Unused by the kernels: it makes ninja recompile them when a toolkit is replaced in place.
target_compile_definitions(kernels PRIVATE PYOPS_TOOLKIT=${CUDAToolkit_VERSION})
if(PYOPS_STRICT)  # around ccache, which repeats ptxas's messages on a hit
  set_property(TARGET kernels PROPERTY CUDA_COMPILER_LAUNCHER
    sh "${PROJECT_SOURCE_DIR}/cmake/strict_nvcc.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
get_target_property(portable_sources kernels SOURCES)
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${architecture_flags}")

if(architectures MATCHES "90a")
  set(hopper_sources
    csrc/attention/backward/backward_hopper.cu
    csrc/attention/prefill/prefill_hopper.cu
    csrc/experts/backward/backward_hopper.cu
    csrc/experts/grouped_gemv_hopper.cu
    csrc/experts/grouped_gemm_hopper.cu
    csrc/experts/slot_gemv_hopper.cu
    csrc/routing/route_cluster_hopper.cu
    csrc/routing/route_streaming_hopper.cu)
  target_sources(kernels PRIVATE ${hopper_sources})
  set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  target_compile_definitions(kernels PRIVATE PYOPS_WITH_HOPPER)
endif()

set_target_properties(pyops PROPERTIES CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(pyops PRIVATE kernels CUDA::cudart_static)
target_compile_definitions(pyops PRIVATE PYOPS_WITH_CUDA)
set_source_files_properties(csrc/bindings/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "PYOPS_ARCHITECTURES=\"${architectures}\";PYOPS_CUDA_VERSION=\"${CUDAToolkit_VERSION}\"")
