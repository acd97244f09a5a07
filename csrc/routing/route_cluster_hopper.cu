// The norm and the router (see route.cu) for many tokens, at the speed of the norm alone.
//
// A router's weights fit no SM, and reading them again for each tile of tokens would take as long as the norm does. So
// a cluster divides the columns: block c stands in for warp c of those that rms_norm gives a row, and keeps those
// columns of the weights in shared memory for good. Tokens stream past in tiles, a row to each warp. In each tile the
// blocks exchange their sums of squares, then their parts of the logits, and each selects for its share of the tokens.
//
// Neither exchange needs a barrier for its buffer. A warp sends its next squares only when it is done with the last
// tile, and no block goes on until it has everyone's.

#include "common/launch.cuh"
#include "ptx/wgmma.cuh"
#include "routing/route_rows.cuh"
#include "routing/select.cuh"

namespace pyops {
namespace {

constexpr int kRows = kClusterTile.tokens;
constexpr int kThreads = 32 * kRows;
constexpr int kExperts = kClusterTile.experts;
constexpr int kAtoms = kVectorsPerThread * 32 * 16 / kAtomRowBytes;

struct Shared {
  char weights[kAtoms][kExperts][kAtomRowBytes];
  union {
    char tokens[kAtoms][kRows][kAtomRowBytes];
    float outgoing[kRows][kExperts];
  };
  float incoming[kRows][kExperts];            // by sender, then by token
  float4 squares[2][kRows][kMaxCluster / 4];  // by turns
  Mbarrier squares_landed[2];
  Mbarrier logits_landed;
};

static_assert(sizeof(Shared) <= kHopperSharedBytes);

// Where a lane's vector i of a row goes, in swizzle atoms of that many rows.
PYOPS_DEVICE uint32_t atom_offset(int num_rows, int row, int i) {
  const int lane = threadIdx.x % 32;
  return ((4 * i + lane / 8) * num_rows + row) * kAtomRowBytes + swizzle(row, lane);
}

// The warpgroups that have experts call this. It leaves the block's part of the logits with the blocks that select.
template <typename T>
PYOPS_DEVICE void multiply_and_send(Shared& shared, int warp, int num_threads, int cluster_size, int share) {
  const int lane = threadIdx.x % 32, rank = cluster_rank();
  const GmmaDesc weights = GmmaDesc::at(shared_address(shared.weights[0][warp / 4 * 64]));
  const GmmaDesc tokens = GmmaDesc::at(shared_address(shared.tokens));
  float sums[kRows / 8][4] = {};
  fence_proxy_async();
  fence_operand(sums);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4 * kAtoms; ++i)
    wgmma<T, kRows>(sums, weights.slice(i, kExperts * kAtomRowBytes), tokens.slice(i, kRows * kAtomRowBytes));
  wgmma_commit();
  wgmma_wait<0>();
  fence_operand(sums);

  named_barrier_sync(1, num_threads);
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {  // a bulk copy may not go to its own block
    const uint32_t token = i / 4 * 8 + lane % 4 * 2 + i % 2;
    float* row = token - rank * share < share ? shared.incoming[token] : shared.outgoing[token];
    row[16 * warp + i % 4 / 2 * 8 + lane / 4] = sums[i / 4][i % 4];
  }
  fence_proxy_async();
  named_barrier_sync(1, num_threads);
  const int bytes = share * sizeof(shared.outgoing[0]);
  if (threadIdx.x == rank) {
    shared.logits_landed.arrive_expect_tx((cluster_size - 1) * bytes);
  } else if (threadIdx.x < cluster_size) {
    shared.logits_landed.tma_copy_to_cluster(threadIdx.x, shared.incoming[rank * share],
                                             shared.outgoing[threadIdx.x * share], bytes);
  }
}

// `share` is how many of a tile's tokens each block selects for.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    route_cluster_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ NormShape shape, int share) {
  using Norm = NormWarp<T>;
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Routing& r = p.routing;
  const int lane = threadIdx.x % 32, warp = warp_id();
  const int rank = cluster_rank(), cluster_size = shape.num_warps.value, tile_tokens = share * cluster_size;
  const int multiplying_threads = ceil_div(r.num_experts, 64) * kWarpgroupThreads;
  const int selected = kRows - 1 - warp;  // among the block's share; the last warps multiply nothing
  const int64_t stride = int64_t{gridDim.y} * tile_tokens;
  int64_t first_token = int64_t{blockIdx.y} * tile_tokens;
  const Norm norm(p.norm, shape, rank);
  const auto has_row = [&](int64_t first) { return warp < tile_tokens && first + warp < r.num_tokens; };

  if (threadIdx.x < sizeof(shared.squares) / sizeof(float4)) (&shared.squares[0][0][0])[threadIdx.x] = {};
  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.squares_landed) barrier.init(kRows);
    shared.logits_landed.init(1);
    fence_proxy_async();
  }
  if (rank == 0 && has_row(first_token)) prefetch_token(p, first_token + warp);
#pragma unroll 1
  for (int expert = (blockIdx.y * kRows + warp) * cluster_size + rank; expert < r.num_experts;
       expert += gridDim.y * kRows * cluster_size) {
    prefetch_l2_range(vectors_of(p.weight, expert), 2 * static_cast<int>(p.hidden));
  }
  cluster_sync();
  pdl_wait(), pdl_trigger();

  typename Norm::Part next_values = {}, next_addends = {};
  const auto load = [&](int64_t first) {
    if (!has_row(first)) return;
    norm.load(next_values, vectors_of(p.x, first + warp));
    norm.load(next_addends, vectors_of(p.norm.residual, first + warp));
  };
  load(first_token);
  typename Norm::Weights gains;
  norm.load_weights(gains);
  uint32_t biases[kExperts / 32];
#pragma unroll
  for (int i = 0; i < kExperts / 32; ++i)
    biases[i] = p.bias ? load_bits(p.bias, p.bias_dtype, held_expert<32>(r, i) * p.bias_stride) : 0;
#pragma unroll 1
  for (int expert = warp; expert < r.num_experts; expert += kRows) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const uint32_t target = shared_address(shared.weights) + atom_offset(kExperts, expert, i);
      norm.exists(i) ? cp_async(target, vectors_of(p.weight, expert) + norm.vector(i)) : st_shared_v4(target, {});
    }
  }
  cp_async_commit();

  // A tile's selection comes a turn late, beside the next one's products.
#pragma unroll 1
  for (uint32_t turn = 0;; ++turn, first_token += stride) {
    const bool is_past_end = first_token >= r.num_tokens, selects = turn > 0 && selected < share;
    typename Norm::Part values;
    float squares = 0;
    if (!is_past_end) {
      squares = warp_reduce_sum<32>(norm.add(values, next_values, next_addends));
      if (!selects) load(first_token + stride);  // The others first have a fence, which would wait for this.
      if (has_row(first_token)) norm.store(vectors_of(p.norm.residual, first_token + warp), values);
    }

    __syncthreads();  // The mbarriers order the last products too, but racecheck cannot follow them.
    float logits[kExperts / 32] = {};
    if (selects) {
      shared.logits_landed.wait(~turn & 1);
#pragma unroll 2
      for (int sender = 0; sender < cluster_size; ++sender) {
#pragma unroll
        for (int i = 0; i < kExperts / 32; ++i) logits[i] += shared.incoming[sender * share + selected][32 * i + lane];
      }
#pragma unroll
      for (int i = 0; i < kExperts / 32; ++i) logits[i] += bits_to_float(biases[i], p.bias_dtype);
      fence_proxy_async();  // Our squares will let the other blocks' bulk copies overwrite what we just read.
      load(first_token + stride);
    }

    if (!is_past_end) {
      __syncwarp();
      Mbarrier& landed = shared.squares_landed[turn % 2];
      float4* sums = shared.squares[turn % 2][warp];
      if (lane < cluster_size) landed.st_async(lane, reinterpret_cast<float*>(sums) + rank, squares);
      if (lane == 0) landed.arrive_expect_tx(cluster_size * sizeof(float));
      landed.wait(turn / 2 % 2);

      norm.scale(values, gains, sums);
      if (has_row(first_token)) norm.store(vectors_of(p.norm.out, first_token + warp), values);
#pragma unroll
      for (int i = 0; i < kVectorsPerThread; ++i) {
        st_shared_v4(shared_address(shared.tokens) + atom_offset(kRows, warp, i),
                     reinterpret_cast<const uint4&>(values[i]));
      }
      cp_async_wait<0>();
      __syncthreads();
      if (32 * warp < multiplying_threads) multiply_and_send<T>(shared, warp, multiplying_threads, cluster_size, share);
    }

    const int64_t token = first_token - stride + rank * share + selected;
    if (selects && token < r.num_tokens) select_experts<32, false>(r, logits, token, true);
    if (is_past_end) break;
  }
  cluster_sync();  // no block may leave while its last copy is under way
}

}  // namespace

Status launch_route_cluster_hopper(const RouteParams& p, Stream stream) {
  const NormShape shape(p.norm);
  const unsigned cluster_size = shape.num_warps.value;
  const int share = kRows / cluster_size;
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) -> Status {
    LaunchShape launch{cluster_size, kThreads, sizeof(Shared), cluster_size};
    int resident;
    PYOPS_TRY((count_resident_clusters<route_cluster_kernel<T>, sizeof(Shared)>(launch, stream, &resident)));
    if (resident == 0) return launch_norm_then_route(p, stream);  // on a small share of a GPU
    launch.grid.y = std::min<int64_t>(resident, ceil_div<int64_t>(p.routing.num_tokens, share * cluster_size));
    PYOPS_TRY((launch_kernel<route_cluster_kernel<T>, sizeof(Shared)>(launch, stream, p, shape, share)));
    return launch_sort_routing(p.routing, stream);
  });
}

}  // namespace pyops
