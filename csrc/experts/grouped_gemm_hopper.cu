// The grouped GEMM with wgmma: both passes in one persistent kernel. expert_kernels.cuh has the formula.
//
// A tile is 192 rows of an expert by a group of up to 192 tokens. Blocks draw tiles by ticket, the first pass's and
// then the second's, which wait only for their own expert's activations. Whoever holds an earlier ticket is running, so
// that wait ends however few blocks the GPU has room for.
//
// Three consumer warpgroups own an m64 tile each, which they decode into wgmma's register operand. Tokens lie along N,
// so a small group takes a narrow instruction and wastes no products. The other four warps fill three pipelines:
// - of tiles;
// - of weights, which come from DRAM, and so 128 bytes of each row at a time;
// - of inputs, which come from L2, and have as many stages as their size leaves room for.

#include "common/pipeline.cuh"
#include "experts/grouped_gemm.cuh"
#include "ptx/wgmma.cuh"

namespace pyops {
namespace {

constexpr int kTileRows = 3 * 64;
constexpr int kConsumerThreads = 3 * kWarpgroupThreads;
constexpr int kGroupSize = 192;

constexpr int kWeightThreads = 64;
constexpr int kWeightStages = 4;  // at most
constexpr int kStageBlocks = kAtomRowBytes / kBlockBytes;
constexpr int kStageBytes = kTileRows * kAtomRowBytes;

constexpr int kInputStages = 8;
constexpr int kLeastRingBytes = 3 * kGroupSize * kAtomRowBytes;  // the largest two, and what wrapping may skip

// The N of the instruction for `count` tokens, and how many blocks of columns a stage of inputs then has.
constexpr int width_of(int count) { return count <= 96 ? (count + 7) & -8 : (count + 15) & -16; }
constexpr int input_blocks(int width) { return kAtomBlocks * (width <= 48 ? 4 : width <= 96 ? 2 : 1); }

struct Tile {
  Group group;  // empty after the last tile
  int pass;
  int first_row;
  Target targets[kGroupSize];
};

// Shared memory is the weights' stages, the inputs' ring, two tiles' scales, and this.
struct Shared {
  Tile tiles[2];
  Groups<kGroupSize> groups;
  Pipeline<2> tile_pipeline;
  Pipeline<kWeightStages> weight_pipeline;
  Pipeline<kInputStages> input_pipeline;
};

constexpr int kRoom = (kHopperSharedBytes - int{sizeof(Shared)}) & -16;

struct Plan {
  Pass passes[2];
  FastDivmod num_tiles[2];  // of a group
  int* counters;            // each expert's finished tiles of the first pass, and then the tickets
  int weight_stages;
  int ring_bytes;
  int scale_bytes;  // of a tile

  constexpr int ring_offset() const { return weight_stages * kStageBytes; }
  constexpr int scales_offset(int stage) const { return ring_offset() + ring_bytes + stage * scale_bytes; }
};

// A position in the inputs' pipeline, whose stages lie end to end in a ring.
struct RingState : PipelineState<kInputStages> {
  int end = 0;

  // Returns the stage's offset.
  PYOPS_DEVICE int place(const Plan& plan, int bytes) {
    const int offset = end + bytes > plan.ring_bytes ? 0 : end;
    end = offset + bytes;
    return offset;
  }
};

// Calls `body(tile, its stage)` for each of the block's tiles.
template <typename Body>
PYOPS_DEVICE void for_each_tile(Shared& shared, Body body) {
  for (PipelineState<2> state;; state.advance()) {
    shared.tile_pipeline.consumer_wait(state);
    if (uniform(shared.tiles[state.stage].group.count) == 0) return;
    body(shared.tiles[state.stage], state.stage);
    shared.tile_pipeline.consumer_release(state);
  }
}

// ---- Producers ----

// The scheduler draws when the weights' warps reach a tile's last stage. A block that drew early would hold a tile
// while others idle.
PYOPS_DEVICE void meet_to_draw() { named_barrier_sync(1, 32 + kWeightThreads); }

PYOPS_DEVICE int draw_ticket(const ExpertsParams& p, const Plan& plan) {
  return lane_id() == 0 ? atomicAdd(plan.counters + p.num_experts, 1) : 0;
}

// One warp describes the tiles, and announces those of the first pass that the consumers have finished.
PYOPS_DEVICE void schedule(const ExpertsParams& p, const Plan& plan, Shared& shared, int ticket) {
  const int first_tickets = shared.groups.count() * plan.num_tiles[0].value;
  PipelineState<2> state;
  for (int unannounced = -1;; meet_to_draw(), ticket = draw_ticket(p, plan)) {
    ticket = uniform(ticket);
    const int pass = ticket >= first_tickets, index = pass ? ticket - first_tickets : ticket;
    const int group_index = plan.num_tiles[pass].quotient(index);
    const Group group = group_index < shared.groups.count() ? shared.groups.find(group_index, p.num_experts) : Group{};

    Tile& tile = shared.tiles[state.stage];
    if (lane_id() == 0)
      tile.group = group, tile.pass = pass, tile.first_row = plan.num_tiles[pass].remainder(index) * kTileRows;
    if (pass == 1) {
      pdl_wait();
#pragma unroll 3
      for (int place = lane_id(); place < group.count; place += 32)
        tile.targets[place] = Target::of(p, group.first + place);
    }
    shared.tile_pipeline.producer_commit(state);
    state.advance();

    shared.tile_pipeline.producer_acquire(state);  // So the tile before this one is finished.
    if (unannounced >= 0 && lane_id() == 0) red_release_add(plan.counters + unannounced, 1);
    unannounced = pass == 0 ? group.expert : -1;
    if (group.count == 0) return;
  }
}

// Two warps. A stage is the m16 tiles in turn, each as its pairs' first rows and then their second. A thread has one
// block of one pair in every m16 tile. A tile's scales go with its first stage.
PYOPS_DEVICE void load_weights(const Plan& plan, uint32_t memory, Shared& shared) {
  const uint32_t thread = threadIdx.x % kWeightThreads, pair = thread / kStageBlocks, own_block = thread % kStageBlocks;
  PipelineState<kWeightStages> state;
  for_each_tile(shared, [&](const Tile& tile, int tile_stage) {
    const Pass& pass = plan.passes[uniform(tile.pass)];
    const int num_blocks = pass.matrix.num_blocks;
    const uint32_t row_bytes = num_blocks * kBlockBytes, m16_bytes = m16_row(pass, 1, 0) * row_bytes;
    const int num_rows = uniform(min(kTileRows, pass.matrix.num_rows - tile.first_row));
    const int64_t first_block = (int64_t{tile.group.expert} * pass.matrix.num_rows + tile.first_row) * num_blocks;
#pragma unroll 2
    for (int byte = 16 * thread; byte < num_rows * num_blocks; byte += 16 * kWeightThreads)
      cp_async(memory + plan.scales_offset(tile_stage) + byte, pass.matrix.scales + first_block + byte);

    const uint8_t* source =
        pass.matrix.blocks + (first_block + m16_row(pass, 0, pair) * num_blocks + own_block) * kBlockBytes;
#pragma unroll 1
    for (int block = 0; block < num_blocks; block += kStageBlocks, source += kAtomRowBytes) {
      if (block + kStageBlocks >= num_blocks) meet_to_draw();
      shared.weight_pipeline.producer_acquire(state);
      const uint32_t target = memory + state.stage * kStageBytes + pair * kAtomRowBytes + swizzle(pair, own_block);
      if (block + own_block < num_blocks) {
#pragma unroll
        for (int m16 = 0; m16 < kTileRows / 16; ++m16) {
          if (m16 % 2 == 0 && 16 * m16 == num_rows) break;
          const uint8_t* rows = source + uint64_t{row_bytes} * (m16 / 4 * 64) + uint64_t{m16_bytes} * (m16 % 4);
          for (int i = 0; i < 2; ++i)
            cp_async_l2_256b(target + (16 * m16 + 8 * i) * kAtomRowBytes, rows + i * row_bytes);
        }
      }
      shared.weight_pipeline.producer_commit_cp_async(state);
      state.advance(plan.weight_stages);
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

// One warp. Past the last whole stage of weights, a stage of inputs is one atom.
PYOPS_DEVICE void load_inputs(const ExpertsParams& p, const Plan& plan, uint32_t memory, Shared& shared) {
  RingState state;
  PipelineState<kInputStages> oldest;
  int num_held = 0, free_bytes = plan.ring_bytes;
  int own_bytes = 0;  // in lane i, what stage i takes or skips of the ring
  pdl_wait(), pdl_trigger();
  for_each_tile(shared, [&](const Tile& tile, int) {
    const Pass& pass = plan.passes[uniform(tile.pass)];
    const int expert = tile.group.expert, count = uniform(tile.group.count), width = width_of(count);
    if (!pass.is_gate_up) {
      const int num_tiles = shared.groups.groups_of(expert) * plan.num_tiles[0].value;
      while (uniform(ld_acquire(plan.counters + expert) < num_tiles)) {
      }
    }
    fence_proxy_async_global();

    const char* atom = static_cast<const char*>(pass.inputs) + chunk_offset(p, uniform(tile.group.first), 0, 0);
#pragma unroll 1
    for (int block = 0; block < pass.matrix.num_blocks; state.advance(), ++num_held) {
      const int blocks = block < (pass.matrix.num_blocks & -kStageBlocks) ? input_blocks(width) : kAtomBlocks;
      const int bytes = blocks / kAtomBlocks * width * kAtomRowBytes, end = state.end,
                offset = state.place(plan, bytes);
      const int taken = bytes + (offset == end ? 0 : plan.ring_bytes - end);
      for (; free_bytes < taken || num_held == kInputStages; oldest.advance(), --num_held) {
        free_bytes += __shfl_sync(kAllLanes, own_bytes, oldest.stage);
        shared.input_pipeline.producer_acquire({oldest.stage, oldest.phase ^ 1});
      }
      free_bytes -= taken, block += blocks;
      if (lane_id() == state.stage) own_bytes = taken;

      const bool is_leader = elect_one();
#pragma unroll 1
      for (int byte = 0; byte < bytes; byte += width * kAtomRowBytes, atom += int64_t{p.num_slots} * kAtomRowBytes) {
        if (is_leader)
          shared.input_pipeline.tma_load_1d_for_wgmma(state, memory + plan.ring_offset() + offset + byte, atom,
                                                      count * kAtomRowBytes);
      }
      if (is_leader) shared.input_pipeline.producer_commit(state);
      __syncwarp();
    }
  });
}

// ---- Consumers ----

// Calls `body` with that width as a constant.
template <int kWidth = width_of(1), typename Body>
PYOPS_DEVICE void with_width(int width, Body body) {
  if constexpr (kWidth < kGroupSize) {
    if (width > kWidth) return with_width<width_of(kWidth + 1)>(width, body);
  }
  body(std::integral_constant<int, kWidth>());
}

template <typename T>
class Consumer {
 public:
  PYOPS_DEVICE Consumer(const Plan& plan, char* memory, Shared& shared)
      : plan_(plan), memory_(memory), shared_(shared) {}

  PYOPS_DEVICE void run(const ExpertsParams& p, const Tile& tile, int tile_stage) {
    const Pass& pass = plan_.passes[uniform(tile.pass)];
    const int warp = warp_id(), lane = lane_id(), num_blocks = pass.matrix.num_blocks;
    WeightTile<T> m16(pass, tile.group.expert, uniform(tile.first_row) / 16 + warp);
    // This lane's part of an ldmatrix of a stage's first two blocks.
    const uint32_t chunk = (16 * warp + lane % 16) * kAtomRowBytes + swizzle(lane, lane / 16);

    shared_.weight_pipeline.consumer_wait(weights_);
    uint8_t* scales = reinterpret_cast<uint8_t*>(memory_) + plan_.scales_offset(tile_stage) +
                      (m16.row() - tile.first_row) * num_blocks;
    if (m16.exists(pass) && !m16.scan(pass.matrix, tile.group.expert, scales)) [[unlikely]] {
#pragma unroll 1
      for (int i = lane % 4; i < 2 * num_blocks; i += 4) scales[i] = Mxfp4<T>::kept(scales[i]);
      __syncwarp();
    }

    const bool is_odd = m16.has_odd_blocks();
    float odd_sums[kGroupSize / 8][4];
    with_width(uniform(tile.group.count), [&](auto width) __attribute__((always_inline)) {
      float sums[width / 8][4] = {};
      int block = 0;
#pragma unroll 1
      for (; block + kStageBlocks <= num_blocks; block += kStageBlocks)
        multiply<kStageBlocks>(sums, block, num_blocks, chunk, scales);
#pragma unroll 1
      for (; block + kAtomBlocks <= num_blocks; block += kAtomBlocks)
        multiply<kAtomBlocks>(sums, block, num_blocks, chunk, scales);
      if (block < num_blocks) multiply<1>(sums, block, num_blocks, chunk, scales);

      if (is_odd) [[unlikely]] {
        copy_sums(odd_sums, sums);
      } else if (m16.exists(pass)) {
        m16.finish(p, pass, tile.group, sums, tile.targets);
      }
    });
    if (is_odd) m16.finish_odd(p, pass, tile.group, odd_sums);
  }

 private:
  // Some blocks of one stage of weights. Each is decoded while the one before it is multiplied. With other ways out of
  // this than its end, ptxas would keep every block's operands alive, and then serialise the wgmma.
  template <int kBlocks, int kN8Tiles>
  PYOPS_DEVICE void multiply(float (&sums)[kN8Tiles][4], int first, int num_blocks, uint32_t chunk,
                             const uint8_t* row_scales) {
    constexpr int kWidth = 8 * kN8Tiles, kAtomBytes = kWidth * kAtomRowBytes;
    constexpr int kInputBlocks = kBlocks == kStageBlocks ? input_blocks(kWidth) : kAtomBlocks;
    const uint32_t memory = shared_address(memory_), scales = shared_address(row_scales) + first;
    uint32_t words[ceil_div(kBlocks, 2)][4], upper = ld_shared_u8(scales), lower = ld_shared_u8(scales + num_blocks);
    if constexpr (kBlocks < kStageBlocks) chunk ^= first % kStageBlocks * kBlockBytes;
    shared_.weight_pipeline.consumer_wait(weights_);
#pragma unroll
    for (int i = 0; 2 * i < kBlocks; ++i)
      ldmatrix_x4(words[i], memory + weights_.stage * kStageBytes + (chunk ^ 2 * i * kBlockBytes));
    if (kBlocks == kStageBlocks || first + kBlocks == num_blocks)
      shared_.weight_pipeline.consumer_release(weights_), weights_.advance(plan_.weight_stages);

    GmmaDesc atoms;
    PipelineState<kInputStages> in_use;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint32_t* pair = &words[block / 2][block % 2 * 2];
      uint32_t a[2][4];
      Mxfp4<T>::decode(a, pair[0], pair[1], Mxfp4<T>::factor(upper), Mxfp4<T>::factor(lower));
      if (block + 1 < kBlocks)
        upper = ld_shared_u8(scales + block + 1), lower = ld_shared_u8(scales + num_blocks + block + 1);
      const int place = block % kInputBlocks;
      if (place == 0) {
        atoms =
            GmmaDesc::at(memory + plan_.ring_offset() + inputs_.place(plan_, kInputBlocks / kAtomBlocks * kAtomBytes));
        shared_.input_pipeline.consumer_wait(inputs_);
      }
      fence_operand(a);
      wgmma_fence();
      for (int i = 0; i < 2; ++i)
        wgmma<T, kWidth, true, false>(sums, a[i],
                                      atoms + (place / kAtomBlocks * kAtomBytes + place % kAtomBlocks * 64 + 32 * i));
      wgmma_commit();
      wgmma_wait<1>();
      if (place == 0) {
        if (block > 0) release_inputs(in_use);
        in_use = inputs_, inputs_.advance();
      }
    }
    wgmma_wait<0>();
    fence_operand(sums);
    release_inputs(in_use);
  }

  // Only wgmma reads them, and it ends for a whole warp at once.
  PYOPS_DEVICE void release_inputs(PipelineState<kInputStages> state) const {
    if (lane_id() == 0) shared_.input_pipeline.consumer_release(state);
  }

  const Plan& plan_;
  char* memory_;
  Shared& shared_;
  PipelineState<kWeightStages> weights_;
  RingState inputs_;
};

template <typename T>
__global__ void __launch_bounds__(kConsumerThreads + kWarpgroupThreads, 1)
    grouped_gemm_hopper_kernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + kRoom);
  const int producer = warp_id() - kConsumerThreads / 32;
  if (threadIdx.x == 0) {
    shared.tile_pipeline.init(32, blockDim.x - 32);
    shared.weight_pipeline.init(kWeightThreads, kConsumerThreads);
    shared.input_pipeline.init(1, kConsumerThreads / 32);
  }
  // The gather has waited for the routing and the weights, so they are read early: see load_early().
  // It has zeroed the counters too.
  const int ticket = producer == 0 ? draw_ticket(p, plan) : 0;
  shared.groups.plan(p);

  if (producer >= 0) {
    setmaxnreg_dec<32>();
    if (producer == 0) {
      schedule(p, plan, shared, ticket);
    } else if (producer == 1) {
      load_inputs(p, plan, shared_address(memory), shared);
    } else {
      load_weights(plan, shared_address(memory), shared);
    }
  } else {
    setmaxnreg_inc<160>();
    pdl_wait(), pdl_trigger();
    Consumer<T> consumer(plan, memory, shared);
    for_each_tile(shared,
                  [&](const Tile& tile, int stage) __attribute__((always_inline)) { consumer.run(p, tile, stage); });
  }
}

constexpr int weight_stages_that_fit(int num_blocks) {
  return (kRoom - 2 * kTileRows * num_blocks - kLeastRingBytes) / kStageBytes;
}

static_assert(weight_stages_that_fit(kMaxHopperGemmColumns / kBlockValues) == 1);

}  // namespace

Status launch_grouped_gemm_hopper(const ExpertsParams& p, const Pass& gate_up, const Pass& down, int* counters,
                                  Stream stream) {
  const int num_blocks = std::max(p.gate_up.num_blocks, p.down.num_blocks);
  const auto tiles = [](const Projection& matrix) { return FastDivmod(ceil_div(matrix.num_rows, kTileRows)); };
  Plan plan{.passes = {gate_up, down},
            .num_tiles = {tiles(p.gate_up), tiles(p.down)},
            .counters = counters,
            .weight_stages = std::min(kWeightStages, weight_stages_that_fit(num_blocks)),
            .scale_bytes = kTileRows * num_blocks};
  plan.ring_bytes = (kRoom - plan.scales_offset(2)) & -1024;
  const LaunchShape shape{static_cast<unsigned>(device_attribute<cudaDevAttrMultiProcessorCount>(stream.device)),
                          kConsumerThreads + kWarpgroupThreads, kHopperSharedBytes};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<grouped_gemm_hopper_kernel<T>, kHopperSharedBytes>(shape, stream, p, plan);
  });
}

}  // namespace pyops
