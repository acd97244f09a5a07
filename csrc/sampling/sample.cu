// Draws a token from each row. A token's mass is exp((logit - largest) / temperature), and every filter comes down to
// a floor: the least logit that is kept.
//
// A row is cut into segments of 512 tokens, which a warp holds in registers. The first kernel finds each segment's
// largest logit and mass. In the second, a block draws a segment from those, and then a token from that segment. Only
// a filter makes it read more, and then only the segments that reach the floor.

#include <cfloat>

#include "common/launch.cuh"
#include "sampling/sample.h"
#include "sampling/search.cuh"

namespace pyops {
namespace {

constexpr int kPerLane = 16;
constexpr int kSegmentTokens = 32 * kPerLane;
constexpr int kSummaryWarps = 4;
constexpr float kUnit = 0x1p31f;  // the likeliest token's mass, where masses are integers

struct Segment {
  float largest;
  float mass;  // of its kept tokens, as a multiple of its largest's
};

using Options = double[kNumSampleOptions];

PYOPS_DEVICE const void* address_at(const RowValues& values, int64_t row) {
  return static_cast<const char*>(values.data) + row * values.stride_bytes;
}

PYOPS_DEVICE void prefetch(const RowValues& values, int64_t row) {
  if (values.data) prefetch_l2(address_at(values, row));
}

// One path serves every dtype, so lanes that read different options wait for memory together.
PYOPS_DEVICE double value_at(const RowValues& values, int64_t row) {
  const auto* words = static_cast<const int32_t*>(address_at(values, row));
  const int32_t low = values.data ? words[0] : 0, high = values.is_wide ? words[1] : 0;
  const double as_float = values.is_wide ? __hiloint2double(high, low) : __int_as_float(low);
  const double as_integer = values.is_wide ? int64_t{high} << 32 | static_cast<uint32_t>(low) : int64_t{low};
  return !values.data ? values.number : values.is_integer ? as_integer : as_float;
}

// Clamped, so that neither a difference of 0 nor one of -inf becomes NaN.
struct Temperature {
  float value, scale;

  PYOPS_DEVICE explicit Temperature(double given)
      : value(min(max(static_cast<float>(given), 1e-30f), 1e30f)), scale(kLog2e / value) {}

  PYOPS_DEVICE float mass(float logit, float largest) const { return ex2_approx((logit - largest) * scale); }
};

PYOPS_DEVICE float warp_largest(float value) { return from_key(warp_reduce_max<32>(to_key(value))); }

template <typename T>
struct Row {
  const T* data;
  int vocab;

  PYOPS_DEVICE Row(const SampleParams& p, unsigned index)
      : data(static_cast<const T*>(p.logits) + index * p.row_stride), vocab(p.vocab) {}

  PYOPS_DEVICE float logit(int token) const { return token < vocab ? static_cast<float>(data[token]) : -INFINITY; }

  // A lane gets the same tokens at any alignment, which fixes the order of the sums.
  PYOPS_DEVICE void load(int segment, float (&logits)[kPerLane]) const {
    const int first = segment * kSegmentTokens + threadIdx.x % 32 * kPerLane;
    const T* source = data + first;
    if (first + kPerLane <= vocab && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
      const auto vector = load_vector(reinterpret_cast<const Vector<T, kPerLane>*>(source));
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) logits[i] = static_cast<float>(vector.values[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) logits[i] = logit(first + i);
    }
  }
};

PYOPS_DEVICE Segment summarize(const float (&logits)[kPerLane], Temperature temperature, float floor) {
  float largest = -INFINITY, mass = 0;
#pragma unroll
  for (const float logit : logits) largest = max_nan(largest, logit);
  largest = warp_largest(largest);
#pragma unroll
  for (const float logit : logits) mass += logit >= floor ? temperature.mass(logit, largest) : 0;
  return {largest, warp_reduce_sum<32>(mass)};
}

template <typename T>
__global__ void __launch_bounds__(kSummaryWarps * 32)
    summarize_kernel(const __grid_constant__ SampleParams p, Segment* segments, int num_segments) {
  const unsigned blocks_per_row = ceil_div(num_segments, kSummaryWarps);
  const unsigned row = blockIdx.x / blocks_per_row;
  const int segment = blockIdx.x % blocks_per_row * kSummaryWarps + threadIdx.x / 32;
  warm_up(p, p.logits);
  if (threadIdx.x == 0) prefetch(p.options[kTemperature], row);
  pdl_wait(), pdl_trigger();
  if (segment >= num_segments) return;
  const double temperature = value_at(p.options[kTemperature], row);
  float logits[kPerLane];
  Row<T>(p, row).load(segment, logits);
  const Segment summary = summarize(logits, Temperature(temperature), -FLT_MAX);
  if (threadIdx.x % 32 == 0) segments[int64_t{row} * num_segments + segment] = summary;
}

// A team's row, in the second kernel. All its threads call each method, and hold the same values.
template <typename T>
struct Distribution {
  // How much of a key tells two values of T apart.
  static constexpr int kKeyBytes = std::is_same_v<T, __nv_bfloat16> ? 2 : std::is_same_v<T, __half> ? 3 : 4;

  Row<T> row;
  Segment* segments;
  int num_segments;
  Team team;
  Temperature temperature;
  float largest;
  float floor = -FLT_MAX;

  PYOPS_DEVICE uint64_t segment_mass(int index) const {
    const Segment segment = segments[index];
    return segment.largest < floor ? 0
                                   : __float2ull_rn(segment.mass * temperature.mass(segment.largest, largest) * kUnit);
  }

  // Shares out the segments that reach the floor among the team's warps.
  template <typename Visit>
  PYOPS_DEVICE void for_each_segment(Visit visit) const {
    const int step = team.size * kSearchWarps;
    for (int first = threadIdx.x / 32 * team.size + team.rank(); first < num_segments; first += 32 * step) {
      const int own = first + threadIdx.x % 32 * step;
      unsigned left = __ballot_sync(kAllLanes, own < num_segments && segments[own].largest >= floor);
      for (; left != 0; left &= left - 1) {
        const int segment = first + (__ffs(left) - 1) * step;
        float logits[kPerLane];
        row.load(segment, logits);
        visit(segment, logits);
      }
    }
  }

  // Raises the floor to the token that covers `point`, with the likeliest first. The same search among the segments'
  // largest logits can only end lower, so it supplies a first floor, which rules out most segments.
  template <typename Weight>
  PYOPS_DEVICE void raise_floor(Selector& selector, Weight weight, uint64_t point) {
    const auto for_each_largest = [&](auto visit) {
#pragma unroll 1
      for (int i = threadIdx.x; i < num_segments; i += kSearchThreads) visit({segments[i].largest});
    };
    const auto for_each_logit = [&](auto visit) {
      for_each_segment([&](int, const float (&logits)[kPerLane]) { visit(logits); });
    };
    if (floor == -FLT_MAX) floor = selector.select(Team{1}, for_each_largest, weight, point, floor, 2);
    floor = selector.select(team, for_each_logit, weight, point, floor, kKeyBytes);
  }

  // Takes the tokens below the floor out of the segments' masses.
  PYOPS_DEVICE void reweigh() const {
    for_each_segment([&](int segment, const float (&logits)[kPerLane]) {
      const float mass = summarize(logits, temperature, floor).mass;
      if (threadIdx.x % 32 == 0) segments[segment].mass = mass;
    });
    team.sync();
  }

  PYOPS_DEVICE void filter(const Options& options) {
    const double &top_k = options[kTopK], &top_p = options[kTopP], &min_p = options[kMinP];
    const bool has_top_k = top_k > 0 && top_k < row.vocab, has_top_p = top_p < 1;
    if (!has_top_k && !has_top_p && min_p <= 0) return;
    __shared__ Selector selector;
    if (has_top_k) raise_floor(selector, [](float) { return 1u; }, static_cast<uint64_t>(top_k) - 1);
    if (has_top_p) {
      if (has_top_k) reweigh();
      const uint64_t total =
          locate(num_segments, [&](int i) { return segment_mass(i); }, [](uint64_t) { return 0; }).total;
      const auto mass = [&](float logit) { return __float2uint_rn(temperature.mass(logit, largest) * kUnit); };
      raise_floor(selector, mass, __double2ull_ru(max(top_p * total, 1.0)) - 1);
    }
    if (min_p > 0) floor = max(floor, __fadd_ru(largest, temperature.value * logf(min(min_p, 1.0))));
    reweigh();
  }

  // For one block alone.
  PYOPS_DEVICE int draw(double uniform) const {
    const auto inside = [](double point, uint64_t total) { return min(static_cast<uint64_t>(point), total - 1); };
    const Place segment = locate(
        num_segments, [&](int i) { return segment_mass(i); },
        [&](uint64_t total) { return inside(uniform * total, total); });
    const int first = segment.index * kSegmentTokens;
    const float own_largest = segments[segment.index].largest;  // so that the masses cannot all round to 0
    const auto mass = [&](int i) {
      const float logit = row.logit(first + i);
      return logit < floor ? 0 : __float2uint_rn(temperature.mass(logit, own_largest) * kUnit);
    };
    const auto point = [&](uint64_t total) {
      return inside(segment.offset * (static_cast<double>(total) / segment.weight), total);
    };
    return first + locate(kSegmentTokens, mass, point).index;
  }
};

PYOPS_DEVICE float find_largest(const Segment* segments, int num_segments) {
  __shared__ float of_warps[kSearchWarps];
  float largest = -INFINITY;
#pragma unroll 1
  for (int i = threadIdx.x; i < num_segments; i += kSearchThreads) largest = max_nan(largest, segments[i].largest);
  largest = warp_largest(largest);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  return warp_largest(of_warps[threadIdx.x % kSearchWarps]);
}

#if __CUDA_ARCH__ >= 900
constexpr int kLeastBlocksPerSm = kDrawBlocksPerSm;
#else
constexpr int kLeastBlocksPerSm = 1;  // two would spill
#endif

template <typename T>
__global__ void __launch_bounds__(kSearchThreads, kLeastBlocksPerSm)
    draw_kernel(const __grid_constant__ SampleParams p, Segment* segments, int num_segments, Team team) {
  const unsigned row = blockIdx.x / team.size;
  segments += int64_t{row} * num_segments;
  __shared__ Options options;
  const int option = kSearchThreads - 1 - threadIdx.x;  // the last threads are the likeliest to have no segment
  warm_up(p, p.logits);
  if (option < kNumSampleOptions) prefetch(p.options[option], row);
  pdl_wait(), pdl_trigger();
  if (option < kNumSampleOptions) options[option] = value_at(p.options[option], row);
  const float largest = find_largest(segments, num_segments);  // its barrier publishes the options too

  int token = -1;
  if (isfinite(largest) && !__any_sync(kAllLanes, isnan(options[threadIdx.x % kNumSampleOptions]))) {
    const bool is_greedy = options[kTemperature] <= 0;
    Distribution<T> distribution{{p, row}, segments, num_segments, team, Temperature(options[kTemperature]), largest};
    if (is_greedy) {
      distribution.floor = largest;  // a draw of 0 is then the first of the largest
    } else {
      distribution.filter(options);
    }
    if (team.rank() == 0) token = distribution.draw(is_greedy ? 0 : min(max(options[kUniform], 0.0), 1.0));
  }
  if (team.rank() == 0 && threadIdx.x == 0) p.tokens[row] = token;
}

}  // namespace

Status launch_sample(const SampleParams& p, Stream stream) {
  if (p.num_rows == 0) return cudaSuccess;
  const int num_segments = ceil_div(p.vocab, kSegmentTokens);
  Segment* segments = stream.scratch<Segment>(p.num_rows * num_segments);
  const unsigned rows = p.num_rows, cluster = choose_draw_cluster(rows, describe_gpu(stream.device));
  print_config("sample, ", rows, " rows of ", p.vocab, ": ", cluster, " blocks a row");
  return visit_type(p.dtype, [&]<typename T>(T) -> Status {
    PYOPS_TRY(launch_kernel<summarize_kernel<T>>({rows * ceil_div(num_segments, kSummaryWarps), kSummaryWarps * 32},
                                                 stream, p, segments, num_segments));
    return launch_kernel<draw_kernel<T>>({rows * cluster, kSearchThreads, 0, cluster}, stream, p, segments,
                                         num_segments, Team{static_cast<int>(cluster)});
  });
}

}  // namespace pyops
