// The experts for a few tokens, with a ring that bulk copies fill. The warps then need not keep step, so one's waits
// hide behind another's decoding.

#include "common/pipeline.cuh"
#include "experts/grouped_gemv.cuh"

namespace pyops {
namespace {

using namespace few_tokens;

// The last warp, which has the fewest columns, makes the copies.
class TmaLoader {
 public:
  static constexpr int kStages = 4;

  static PYOPS_DEVICE void prepare() {
    if (threadIdx.x == 0) barriers().init(1, blockDim.x);
  }

  PYOPS_DEVICE TmaLoader(const ExpertsParams& p, const FewPass& pass, const FewPass& next_pass, const FewGroups& groups,
                         const Tiles& tiles, uint32_t ring)
      : p_(p), pass_(pass), next_pass_(next_pass), groups_(groups), ring_(ring), tiles_(tiles) {
    const bool copies = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) == blockDim.x / 32 - 1;
    copies_left_ = copies ? tiles_.left + pass.is_gate_up : 0;
  }

  PYOPS_DEVICE void fill(int count) {
#pragma unroll 1
    for (; copies_left_ > 0 && unread_ < count; --copies_left_, ++unread_) tiles_.left > 0 ? load() : look_ahead();
  }

  PYOPS_DEVICE uint32_t wait() {
    barriers().consumer_wait(read_state_);
    return ring_ + read_state_.stage * tile_bytes(pass_.matrix);
  }

  PYOPS_DEVICE void release() {
    barriers().consumer_release(read_state_);
    read_state_.advance();
    --unread_;
  }

 private:
  static PYOPS_DEVICE TmaPipeline<kStages>& barriers() {
    __shared__ TmaPipeline<kStages> ring;
    return ring;
  }

  PYOPS_DEVICE void load() {
    const Projection& matrix = pass_.matrix;
    const TileSource source(matrix, tiles_.take(p_, pass_, groups_));
    const uint32_t tile = ring_ + write_state_.stage * tile_bytes(matrix);
    barriers().producer_acquire(write_state_);
    if (threadIdx.x % 32 == 0) {
      barriers().tma_load_1d(write_state_, tile + block_bytes(matrix), source.scales, scale_bytes(matrix));
      barriers().tma_load_1d(write_state_, tile, source.blocks, block_bytes(matrix));
      barriers().producer_commit(write_state_);
    }
    __syncwarp();
    write_state_.advance();
  }

  // Memory would idle between the two launches, so it brings the second's first tiles to L2.
  PYOPS_DEVICE void look_ahead() const {
    const Projection& matrix = next_pass_.matrix;
    Tiles tiles(p_, next_pass_, groups_);
#pragma unroll 1
    for (int i = min(tiles.left, kStages - 1); i > 0; --i) {
      const TileSource source(matrix, tiles.take(p_, next_pass_, groups_));
      prefetch_l2_range(source.scales, scale_bytes(matrix));
      prefetch_l2_range(source.blocks, block_bytes(matrix));
    }
  }

  const ExpertsParams& p_;
  const FewPass& pass_;
  const FewPass& next_pass_;
  const FewGroups& groups_;
  uint32_t ring_;
  Tiles tiles_;
  PipelineState<kStages> write_state_, read_state_;
  int copies_left_;
  int unread_ = 0;
};

}  // namespace

Status launch_few_tokens_hopper(const ExpertsParams& p, void* activations, float* terms, Stream stream) {
  return launch<TmaLoader, kHopperSharedBytes>(p, activations, terms, stream);
}

}  // namespace pyops
