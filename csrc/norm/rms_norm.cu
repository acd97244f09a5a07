// RMSNorm, with or without the residual add:
//
//   h = round(residual + x), stored in residual; or just x
//   out = h * rsqrt(mean(h^2) + eps) * weight
//
// A block owns a row.

#include "common/launch.cuh"
#include "norm/arithmetic.cuh"

namespace pyops {
namespace {

template <typename T>
struct Row {
  const T* x;
  T* residual;
  T* out;

  PYOPS_DEVICE Row(const NormParams& p, int64_t index)
      : x(static_cast<const T*>(p.x.data)),
        residual(static_cast<T*>(p.residual.data)),
        out(static_cast<T*>(p.out.data)) {
    const auto advance = [&](int dim, int64_t steps) {
      x += steps * p.x.row_strides[dim];
      residual += steps * p.residual.row_strides[dim];
      out += steps * p.out.row_strides[dim];
    };
    int dim = 0;
#pragma unroll 1
    for (; dim < p.num_row_dims - 1; index /= p.row_sizes[dim++]) advance(dim, index % p.row_sizes[dim]);
    advance(dim, index);
  }
};

// rsqrt(mean + eps) of the block's squares. One barrier; another must come before the next call.
PYOPS_DEVICE float block_inverse_rms(float squares, float inverse_width, float eps) {
  __shared__ WarpSums warp_sums;
  const int num_warps = blockDim.x / 32;
  store_warp_sum(warp_sums, threadIdx.x / 32, num_warps, squares);
  __syncthreads();
  return inverse_rms(warp_sums, num_warps, inverse_width, eps);
}

// For rows of whole, aligned vectors that fit the block's registers: every load is in flight before the first use.
template <typename T, typename Weight, bool kAdd, bool kRoundFirst>
__global__ void __launch_bounds__(kMaxNormThreads)
    rms_norm_kernel(const __grid_constant__ NormParams p, float inverse_width) {
  constexpr int kSize = kVectorSize<T>;
  using Values = Vector<T, kSize>;
  using Weights = Vector<Weight, kSize>;
  const int num_vectors = static_cast<int>(p.width) / kSize;
  const Row<T> row(p, blockIdx.x);
  const auto* x = reinterpret_cast<const Values*>(row.x);
  auto* residual = reinterpret_cast<Values*>(row.residual);
  const auto for_each_vector = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (const int vector = threadIdx.x + i * blockDim.x; vector < num_vectors) body(i, vector);
    }
  };

  for_each_vector([&](int, int vector) {
    prefetch_l2(x + vector);
    if constexpr (kAdd) prefetch_l2(residual + vector);
  });
  pdl_wait(), pdl_trigger();

  Values values[kVectorsPerThread], addends[kVectorsPerThread];
  Weights weights[kVectorsPerThread];
  const auto load_weights = [&] {
    for_each_vector(
        [&](int i, int vector) { weights[i] = load_vector(static_cast<const Weights*>(p.weight) + vector); });
  };
  for_each_vector([&](int i, int vector) {
    values[i] = load_vector(x + vector);
    if constexpr (kAdd) addends[i] = load_vector(residual + vector);
  });
  constexpr bool kWeightsFit = !kAdd || sizeof(Weights) == 16;  // in the registers, beside the other two
  if constexpr (kWeightsFit) load_weights();

  float squares = 0;
  for_each_vector([&](int i, int vector) {
    if constexpr (kAdd) store_vector(residual + vector, values[i] = add(values[i], addends[i]));
    squares = add_squares(squares, values[i]);
  });
  if constexpr (!kWeightsFit) load_weights();
  const float factor = block_inverse_rms(squares, inverse_width, p.eps);

  for_each_vector([&](int i, int vector) {
    store_vector(reinterpret_cast<Values*>(row.out) + vector, normalize(values[i], factor, weights[i], kRoundFirst));
  });
}

// For any strides and width: an element at a time, reading the row twice.
template <typename T>
__global__ void __launch_bounds__(kMaxNormThreads, 1)
    rms_norm_strided_kernel(const __grid_constant__ NormParams p, float inverse_width) {
  constexpr int kSize = kVectorSize<T>;
  const auto for_each_column = [&](auto body) {
    for (int64_t first = threadIdx.x * kSize; first < p.width; first += blockDim.x * kSize) {
#pragma unroll 4
      for (int64_t column = first; column < min(first + kSize, p.width); ++column) body(column);
    }
  };
  const bool adds = p.residual.data != nullptr;
  pdl_wait(), pdl_trigger();

  for (int64_t index = blockIdx.x; index < p.num_rows; index += gridDim.x) {
    const Row<T> row(p, index);
    float squares = 0;
    for_each_column([&](int64_t column) {
      T value = row.x[column * p.x.column_stride];
      if (adds) {
        T& residual = row.residual[column * p.residual.column_stride];
        residual = value = add(value, residual);
      }
      squares = fmaf(value, value, squares);
    });
    const float factor = block_inverse_rms(squares, inverse_width, p.eps);

    const T* source = adds ? row.residual : row.x;
    const int64_t source_stride = adds ? p.residual.column_stride : p.x.column_stride;
    for_each_column([&](int64_t column) {
      const float weight = bits_to_float(load_bits(p.weight, p.weight_dtype, column * p.weight_stride), p.weight_dtype);
      row.out[column * p.out.column_stride] =
          normalize<T>(source[column * source_stride], factor, weight, p.round_first);
    });
    __syncthreads();
  }
}

template <typename T, typename Weight>
Status launch(const NormParams& p, Stream stream) {
  const NormConfig config = choose_norm(p.num_rows, p.width * sizeof(T), is_aligned(p));
  print_config("rms_norm, ", p.num_rows, " rows of ", p.width, ": ", config.in_registers ? "in registers" : "strided",
               ", ", config.num_warps, " warps a row");
  const LaunchShape shape{static_cast<unsigned>(std::min<int64_t>(p.num_rows, INT32_MAX)), 32u * config.num_warps};
  const float inverse_width = 1.f / static_cast<float>(p.width);
  if (!config.in_registers) return launch_kernel<rms_norm_strided_kernel<T>>(shape, stream, p, inverse_width);
  return visit_bool(p.residual.data != nullptr, [&](auto adds) {
    return visit_bool(p.round_first, [&](auto rounds) {
      return launch_kernel<rms_norm_kernel<T, Weight, adds, rounds>>(shape, stream, p, inverse_width);
    });
  });
}

}  // namespace

Status launch_rms_norm(const NormParams& params, Stream stream) {
  if (params.num_rows == 0) return cudaSuccess;
  return visit_type(params.dtype, [&]<typename T>(T) {
    return params.weight_dtype == Dtype::kFp32 ? launch<T, float>(params, stream) : launch<T, T>(params, stream);
  });
}

}  // namespace pyops
