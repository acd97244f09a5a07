// The experts for a few tokens, with a ring that bulk copies fill. The warps then need not keep step, so one's waits
// hide behind another's decoding.

#include "common/ring.cuh"
#include "moe/experts_few.cuh"

namespace pyops {
namespace {

using namespace few_tokens;

// The last warp, which has the fewest columns, makes the copies.
class BulkStream {
 public:
  static constexpr int kStages = 4;

  static PYOPS_DEVICE void prepare() {
    if (threadIdx.x == 0) barriers().init(1, blockDim.x);
  }

  PYOPS_DEVICE BulkStream(const ExpertsParams& p, const FewPass& pass, const FewPass& next_pass,
                          const FewGroups& groups, const Tiles& tiles, uint32_t ring)
      : p_(p), pass_(pass), next_pass_(next_pass), groups_(groups), ring_(ring), tiles_(tiles) {
    const bool copies = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) == blockDim.x / 32 - 1;
    copies_left_ = copies ? tiles_.left + pass.is_gate_up : 0;
  }

  PYOPS_DEVICE void fill(int count) {
#pragma unroll 1
    for (; copies_left_ > 0 && unread_ < count; --copies_left_, ++unread_) tiles_.left > 0 ? load() : look_ahead();
  }

  PYOPS_DEVICE uint32_t wait() {
    barriers().wait_until_full(use_at_);
    return ring_ + use_at_.slot * tile_bytes(pass_.matrix);
  }

  PYOPS_DEVICE void release() {
    barriers().release(use_at_);
    use_at_.advance();
    --unread_;
  }

 private:
  static PYOPS_DEVICE BulkRing<kStages>& barriers() {
    __shared__ BulkRing<kStages> ring;
    return ring;
  }

  PYOPS_DEVICE void load() {
    const Projection& matrix = pass_.matrix;
    const TileSource source(matrix, tiles_.take(p_, pass_, groups_));
    const uint32_t tile = ring_ + load_at_.slot * tile_bytes(matrix);
    barriers().wait_until_empty(load_at_);
    if (threadIdx.x % 32 == 0) {
      barriers().copy_bulk(load_at_, tile + block_bytes(matrix), source.scales, scale_bytes(matrix));
      barriers().copy_bulk(load_at_, tile, source.blocks, block_bytes(matrix));
      barriers().arrive(load_at_);
    }
    __syncwarp();
    load_at_.advance();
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
  Cursor<kStages> load_at_, use_at_;
  int copies_left_;
  int unread_ = 0;
};

}  // namespace

Status launch_few_tokens_hopper(const ExpertsParams& p, void* activations, float* terms, Queue queue) {
  return launch<BulkStream, kHopperSharedBytes>(p, activations, terms, queue);
}

}  // namespace pyops
