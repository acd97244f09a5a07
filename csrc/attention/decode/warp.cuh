// One warp's share of a decode tile: its rows, over steps of keys that arrive through a pipeline in shared memory.
#pragma once

#include "attention/decode/n8_tile.cuh"

namespace pyops {

// How a decode block is built. One of 8 rows gives each warp a pipeline of its own, and has no barrier in its loop.
// One of more rows has a single pipeline.
template <int kHeadDim_, bool kFp8_, int kRows_, bool kSplitKv_, int kWarps_, int kStepKeys_, int kStages_>
struct DecodeShape {
  static constexpr int kHeadDim = kHeadDim_, kRows = kRows_, kWarps = kWarps_, kStepKeys = kStepKeys_,
                       kStages = kStages_;
  static constexpr bool kFp8 = kFp8_;
  static constexpr bool kSplitKv = kSplitKv_;  // a sequence may be shared among blocks
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kPipelines = kRows == 8 ? kWarps : 1;
  static constexpr int kWarpRows = kRows * kPipelines / kWarps;
  static constexpr int kPipelineThreads = kThreads / kPipelines;
  static constexpr int kStepBytes = kStepKeys * kHeadDim * (kFp8 ? 2 : 4);
};

template <typename T, typename Shape>
class DecodeWarp {
  static constexpr int kHeadDim = Shape::kHeadDim, kStages = Shape::kStages;
  static constexpr bool kFp8 = Shape::kFp8;
  using Loader = KvLoader<kHeadDim, Shape::kStepKeys, Shape::kPipelineThreads>;
  using Fragments = KvFragments<T, kHeadDim, kFp8, Loader::kAtomBytes>;
  static constexpr int kN8Tiles = Shape::kWarpRows / 8;
  static constexpr int kGroups = Shape::kStepKeys / 16;

  // Without split-KV, a step waits for K and V apart, so that its softmax is done by the time that V has come.
  static constexpr int kWaitsPerStep = Shape::kSplitKv || kFp8 ? 1 : 2;

 public:
  // Whether the warps have the same rows and divide the keys. Otherwise each has rows of its own, and every key.
  static PYOPS_DEVICE bool divides_keys(const Tile& tile) {
    return Shape::kPipelines > 1 || (kGroups == Shape::kWarps && tile.num_rows <= Shape::kWarpRows);
  }

  static PYOPS_DEVICE void sync_pipeline() { Shape::kPipelines > 1 ? __syncwarp() : __syncthreads(); }

  // Trees would slow the other shapes, so config.h sends them only here.
  static PYOPS_DEVICE bool has_tree(const AttentionParams& p) {
    return Shape::kPipelines == 1 && !Shape::kSplitKv && p.tree;
  }
  static PYOPS_DEVICE TreeNode* nodes() {
    __shared__ TreeNode nodes[Shape::kRows];
    return nodes;
  }

  // Attends to this warp's part of the keys begin..end. `load_scalars()` may add small loads to the first ones, and
  // `while_loading()` runs once all those are on their way.
  template <typename LoadScalars, typename WhileLoading>
  PYOPS_DEVICE void mainloop(const AttentionParams& p, const Tile& tile, int begin, int end, int warp, uint32_t stages,
                             LoadScalars load_scalars, WhileLoading while_loading) {
    constexpr int kKeyStride = Shape::kPipelines * Shape::kStepKeys;
    const int first_row = divides_keys(tile) ? 0 : warp * Shape::kWarpRows;
    int key = begin + warp % Shape::kPipelines * Shape::kStepKeys;
    const auto exists = [&](int steps_ahead) { return key + steps_ahead * kKeyStride < end; };
    const auto look_up = [&](Loader& loader, int steps_ahead) {
      if (exists(steps_ahead)) loader.look_up(p, tile, key + steps_ahead * kKeyStride);
    };
    const auto load = [&](const Loader& loader, int steps_ahead, int stage, auto between) {
      const uint32_t destination = stages + stage * Shape::kStepBytes;
      if (exists(steps_ahead)) kFp8 ? loader.load_fp8(p, tile, destination) : loader.load_k(p, tile, destination);
      if (kWaitsPerStep == 2) cp_async_commit();
      between();
      if (exists(steps_ahead) && !kFp8) loader.load_v(p, tile, destination);
      cp_async_commit();
    };

    // Loads return in order. Page ids go ahead of any keys, here and in the loop; Q is needed with the first keys.
    Loader loaders[kStages + 1];
#pragma unroll
    for (int step = 0; step < kStages + Shape::kSplitKv; ++step) look_up(loaders[step], step);
    load(loaders[0], 0, 0, [&] {
      const int q_row = settled(first_row);
      for_each_n8_tile([&](int i) { rows_[i].load_q(p, tile, q_row + i * 8); });
      scale_ = p.cache.k_scale[tile.kv_head];
      load_scalars();
      __syncwarp();  // or the compiler moves those loads down to their first use
    });
#pragma unroll
    for (int step = 1; step < kStages; ++step) load(loaders[step], step, step, [] {});
    Loader& next = loaders[kStages];
    for_each_n8_tile([&](int i) { rows_[i].find_last_keys(p, tile, first_row + i * 8); });
    while_loading();
    scale_ *= p.scale * kLog2e;

#pragma unroll 1
    for (int stage = 0; key < end; key += kKeyStride, stage = stage == kStages - 1 ? 0 : stage + 1) {
      if (!Shape::kSplitKv) look_up(next, kStages);
      cp_async_wait<kWaitsPerStep * kStages - 1>();
      sync_pipeline();

      const uint32_t fragment = fragment_address(stages + stage * Shape::kStepBytes);
      if (Shape::kPipelines == 1 && divides_keys(tile)) {
        attend<1>(p, tile, first_row, key + warp * 16, fragment + warp * kGroupBytes);
      } else if (kWaitsPerStep == 2 || first_row < tile.num_rows) {  // attend() may have a barrier
        attend<kGroups>(p, tile, first_row, key, fragment);
      }

      if (exists(kStages)) sync_pipeline();  // everyone has read the stage
      const Loader current = next;
      if (Shape::kSplitKv) look_up(next, kStages + 1);
      load(current, kStages, stage, [] {});
    }
  }

  PYOPS_DEVICE void store(SoftmaxState<kHeadDim>* states) const {
    for_each_n8_tile([&](int i) { rows_[i].store(states + i * 8); });
  }

 private:
  template <typename Body>
  static PYOPS_DEVICE void for_each_n8_tile(Body body) {
#pragma unroll
    for (int i = 0; i < kN8Tiles; ++i) body(i);
  }

  // One step of the online softmax, over kCount groups of 16 keys: scores = Q K^T, the mask, p, and out += p V.
  template <int kCount>
  PYOPS_DEVICE void attend(const AttentionParams& p, const Tile& tile, int first_row, int first_key,
                           uint32_t fragment) {
    float scores[kN8Tiles][kCount][4] = {};
#pragma unroll
    for (int group = 0; group < kCount; ++group) {
      Fragments::for_each_k(fragment + group * kGroupBytes, [&](int slice, const uint32_t (&k)[4]) {
        for_each_n8_tile([&](int i) { mma<T>(scores[i][group], k, rows_[i].q[slice][0], rows_[i].q[slice][1]); });
      });
#pragma unroll
      for (int i = 0; i < kN8Tiles * 4; ++i) scores[i / 4][group][i % 4] *= scale_;
    }
    if (!has_tree(p)) {
      Mask{p.window}.apply<kCount>(tile.unmasked(p, first_key), [&](int group, auto is_hidden) {
        for_each_n8_tile([&](int i) { rows_[i].hide(scores[i][group], first_key, group, is_hidden); });
      });
    } else if (!tile.unmasked_in_tree(p).holds(first_key, kCount * 16)) {
      for_each_n8_tile([&](int i) { rows_[i].hide(scores[i], first_key, nodes() + first_row + i * 8); });
    }
    for_each_n8_tile([&](int i) { rows_[i].update_row_max(scores[i]); });

    uint32_t p_frag[kCount][kN8Tiles][2];
#pragma unroll
    for (int group = 0; group < kCount; ++group) {
      for_each_n8_tile([&](int i) { rows_[i].exponentiate(scores[i][group], p_frag[group][i]); });
    }
    if constexpr (kWaitsPerStep == 2) {
      cp_async_wait<2 * kStages - 2>();
      sync_pipeline();
    }
#pragma unroll
    for (int group = 0; group < kCount; ++group) {
      Fragments::for_each_v(fragment + group * kGroupBytes, [&](int slice, const uint32_t (&v)[4]) {
        for_each_n8_tile([&](int i) {
          mma<typename Fragments::Value>(rows_[i].out[slice], v, p_frag[group][i][0], p_frag[group][i][1]);
        });
      });
    }
  }

  N8Tile<Fragments> rows_[kN8Tiles];
  float scale_;
};

}  // namespace pyops
