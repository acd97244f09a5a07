// The backward pass of attention:
//
//   P = exp(scale Q K^T - lse)      delta = rowsum(dO * O) - dlse      dS = P * (dO V^T - delta)
//   dQ = scale dS K                 dK = scale dS^T Q                  dV = P^T dO
//
// A block owns either rows of Q and dO, and sweeps the keys that they see, or keys and their values, and sweeps the
// rows that see them. Both work P out, which costs seven products in place of five. In return no block adds to
// another's result, so the bits are the same on every run. The second is the first transposed, and one class does both.
#pragma once

#include "attention/backward/backward.h"
#include "attention/backward/band.cuh"
#include "common/sweep.cuh"

namespace pyops {

// At head dim 128, a warp has no registers for both dK and dV.
enum class Gradient { kQ, kK, kV, kKAndV };

template <typename Products, int kHeadDim, Gradient kGradient>
struct AttentionSweep {
  using Params = AttentionBackwardParams;
  using T = typename Products::T;
  static constexpr bool kOwnsQueries = kGradient == Gradient::kQ;
  static constexpr bool kSumsScores = kGradient != Gradient::kV;  // for dQ or dK
  static constexpr bool kSumsValues = kGradient == Gradient::kV || kGradient == Gradient::kKAndV;
  static constexpr int kRows = Products::kRows, kAtoms = kHeadDim / kAtomSide, kRegisters = 232;
  static constexpr int kStages = Products::kIsHopper ? 4 : 4 - kAtoms;

  // A pair is Q and dO, or K and V.
  struct Shared {
    char own[kRows / 16][2][kAtoms][kGroupBytes];
    char stages[kStages][2][kAtoms][kSquareAtomBytes];
    RowStats stats[kStages][kAtomSide];
  };

  // Packed document b has the tiles from number offsets[b] * per_token / kRows + b, which leaves each enough room.
  static constexpr int per_token(const AttentionParams& p) { return kOwnsQueries ? p.group_size.value : 1; }
  static constexpr int tiles_per_sequence(const AttentionParams& p) {
    return ceil_div(kOwnsQueries ? p.q_len * p.group_size.value : p.kv_capacity, kRows);
  }
  static constexpr int num_tiles(const AttentionParams& p) {
    return p.q_offsets && p.batch > 0 ? p.num_tokens * per_token(p) / kRows + p.batch : p.batch * tiles_per_sequence(p);
  }
  static Status launch(const Params& b, Stream stream) {
    return Products::template launch<AttentionSweep>(b, num_tiles(b.forward) * b.forward.cache.num_heads, stream);
  }

  const Params& b;
  const AttentionParams& p;
  Shared& shared;
  int kv_head;
  int number;  // of the tile. The longest come first: later rows, and earlier keys.
  Band band;
  Range own;       // whose gradients the block stores
  Range involved;  // those of them that see or are seen. The others may hold NaN, and are loaded as zeros.
  Range swept;
  bool exists;
  int num_steps;

  PYOPS_DEVICE AttentionSweep(const Params& b, Shared& shared)
      : b(b),
        p(b.forward),
        shared(shared),
        kv_head(blockIdx.x % p.cache.num_heads),
        number((kOwnsQueries ? gridDim.x - 1 - blockIdx.x : blockIdx.x) / p.cache.num_heads),
        band(p, find_sequence()) {
    const Range all = kOwnsQueries  ? band.rows(p)
                      : p.q_offsets ? Range{band.kv_begin, band.kv_end}
                                    : Range{0, p.kv_capacity};
    const int within = number - first_number(band.index), first = all.begin + within * kRows;
    own = Range{first, first + kRows} & all;
    exists = !own.is_empty();
    involved = kOwnsQueries ? own : own & band.keys_seen_by(p, band.rows(p));
    swept = partners(involved);
    num_steps = swept.is_empty() ? 0 : ceil_div(swept.end - swept.begin, kAtomSide);
  }

  PYOPS_DEVICE int first_number(int sequence) const {
    if (!p.q_offsets) return sequence * tiles_per_sequence(p);
    return clamp(load_int(p.q_offsets.at(sequence)), 0, p.num_tokens) * per_token(p) / kRows + sequence;
  }

  PYOPS_DEVICE int find_sequence() const {
    if (!p.q_offsets) return number / tiles_per_sequence(p);
    int found = 0;
    for (int span = p.batch; span > 1;) {  // a 32-way search
      span = ceil_div(span, 32);
      const int probe = found + lane_id() * span;
      found += span * (31 - __clz(__ballot_sync(kAllLanes, probe < p.batch && first_number(probe) <= number) | 1));
    }
    return found;
  }

  PYOPS_DEVICE Range partners(Range range) const {
    return kOwnsQueries ? band.keys_seen_by(p, range) : band.rows_that_see(p, range);
  }

  PYOPS_DEVICE Query query(int row) const {
    return {band.q_begin + p.group_size.quotient(row), kv_head * p.group_size.value + p.group_size.remainder(row)};
  }

  PYOPS_DEVICE int lse_index(int row) const {
    const auto [token, head] = query(row);
    return (band.index * p.q_len + token) * p.group_size.value * p.cache.num_heads + head;
  }

  template <bool kIsRow>
  PYOPS_DEVICE char* address(const HeadTensor& tensor, int index) const {
    const auto [token, head] = kIsRow ? query(index) : Query{index, kv_head};
    return tensor.at(band.index, token, head);
  }

  template <bool kAreRows, int kCount, int kThreads>
  PYOPS_DEVICE void copy_pair(const void* destination, int first, Range valid) const {
    const auto copy = [&](const HeadTensor& tensor, int offset) {
      copy_rows<kCount, kAtoms, kThreads>(shared_address(destination) + offset, [&](int i) {
        return valid.holds(first + i) ? address<kAreRows>(tensor, first + i) : nullptr;
      });
    };
    copy(kAreRows ? p.q : p.cache.k, 0);
    copy(kAreRows ? b.grad_out : p.cache.v, kCount * kHeadDim * 2);
  }

  struct Loader {
    const AttentionSweep& s;

    PYOPS_DEVICE explicit Loader(const AttentionSweep& s) : s(s) {}

    PYOPS_DEVICE void load(int step, int stage) const {
      const int first = s.swept.begin + step * kAtomSide, i = threadIdx.x % kLoaderThreads;
      s.template copy_pair<!kOwnsQueries, kAtomSide, kLoaderThreads>(s.shared.stages[stage], first, s.swept);
      if (kOwnsQueries || i >= kAtomSide) return;
      cp_async_or_zeros(shared_address(&s.shared.stats[stage][i]), s.b.stats + s.lse_index(first + i),
                        s.swept.holds(first + i));
    }
  };

  class Consumer {
   public:
    PYOPS_DEVICE explicit Consumer(const AttentionSweep& s) : s_(s) {
      const int row = first_row_of_warp(), unit = s.own.begin + row / Products::kUnitRows * Products::kUnitRows;
      first_ = s.own.begin + row;
      unit_partners_ = s.partners(Range{unit, unit + Products::kUnitRows} & s.involved);

      s.template copy_pair<kOwnsQueries, 16, 32>(s.shared.own[row / 16], first_, s.involved);
      cp_async_commit();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = first_ + row_of_element(2 * half);
        partners_[half] = s.partners(Range{index, index + 1} & s.involved);
        if constexpr (kOwnsQueries) stats_[half] = describe_row(index);
      }
      cp_async_wait<0>();
      __syncwarp();
      if constexpr (kKeepsOwn) load_own(0), load_own(1);
    }

    PYOPS_DEVICE void consume(int step, int stage) {
      const int first = s_.swept.begin + step * kAtomSide;
      if ((Range{first, first + kAtomSide} & unit_partners_).is_empty()) return;
      const uint32_t pair = shared_address(s_.shared.stages[stage]);
      const RowStats* columns = s_.shared.stats[stage];
      const auto stats = [&](int n8, int i) -> const RowStats& {
        return kOwnsQueries ? stats_[i / 2] : columns[column_of_element(n8, i)];
      };

      // P's exponentials overlap the product for dP, and dS overlaps the one for dV.
      Sums p, ds;
      multiply_own(p, 0, pair);
      if constexpr (kSumsScores) multiply_own(ds, 1, pair + kTileBytes);
      Products::template wait<kSumsScores>(p);
      const float scale = s_.p.scale * kLog2e;
      for_elements([&](int n8, int i) { p[n8][i] = ex2_approx(fmaf(p[n8][i], scale, -stats(n8, i).lse)); });
      if (!__all_sync(kAllLanes, (partners_[0] & partners_[1]).holds(first, kAtomSide))) {
        for_elements([&](int n8, int i) {
          if (!partners_[i / 2].holds(first + column_of_element(n8, i))) p[n8][i] = 0;
        });
      }

      Operand p_operand, ds_operand;
      if constexpr (kSumsValues) add_rows(grad_values_, p_operand, p, pair + kTileBytes);
      if constexpr (kSumsScores) {
        Products::template wait<kSumsValues>(ds);
        for_elements([&](int n8, int i) { ds[n8][i] = p[n8][i] * (ds[n8][i] - stats(n8, i).delta); });
        add_rows(grad_scored_, ds_operand, ds, pair);
        Products::template wait<0>(grad_scored_, ds_operand);
      }
      if constexpr (kSumsValues) Products::template wait<0>(grad_values_, p_operand);
    }

    PYOPS_DEVICE void finish() const {
      if constexpr (kSumsScores) store(kOwnsQueries ? s_.b.grad_q : s_.b.grad_k, grad_scored_, s_.p.scale);
      if constexpr (kSumsValues) store(s_.b.grad_v, grad_values_, 1);
    }

   private:
    static constexpr int kTileBytes = kAtoms * kSquareAtomBytes;
    // In registers, if mma's operands leave room. Not for wgmma: up to CUDA 13.0, ptxas can hand the registers of an
    // operand that only wgmma reads to P or dS, although the next step needs it.
    static constexpr bool kKeepsOwn = kAtoms == 1 && !Products::kIsHopper;

    static PYOPS_DEVICE void for_elements(auto visit) {
#pragma unroll
      for (int i = 0; i < 32; ++i) visit(i / 4, i % 4);
    }

    PYOPS_DEVICE void load_own(int which) {
      const auto& rows = s_.shared.own[(first_ - s_.own.begin) / 16][which];
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) load_operand(own_[which][atom], shared_address(rows[atom]));
    }

    // Starts c = one of the warp's pair, times a tile's transpose.
    PYOPS_DEVICE void multiply_own(Sums& c, int which, uint32_t tile) {
      if constexpr (!kKeepsOwn) load_own(which);
      Products::begin(own_[which]);
      Products::template multiply<false, false>(c, own_[which][0], tile);
      if constexpr (kAtoms == 2) Products::template multiply<false, true>(c, own_[which][1], tile + kSquareAtomBytes);
      Products::commit();
    }

    // Starts sums += weights times the tile.
    static PYOPS_DEVICE void add_rows(Sums (&sums)[kAtoms], Operand& rounded, const Sums& weights, uint32_t tile) {
      round_operand<T>(rounded, weights);
      Products::begin(sums, rounded);
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom)
        Products::template multiply<true, true>(sums[atom], rounded, tile + atom * kSquareAtomBytes);
      Products::commit();
    }

    // The four lanes that hold a row share this. Rows past the last repeat it.
    PYOPS_DEVICE RowStats describe_row(int row) const {
      using Chunk = Vector<T, 8>;
      const int source = min(row, s_.own.end - 1), index = s_.lse_index(source);
      const auto* out = reinterpret_cast<const Chunk*>(s_.template address<true>(s_.p.out, source));
      const auto* grad_out = reinterpret_cast<const Chunk*>(s_.template address<true>(s_.b.grad_out, source));
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kHeadDim / 32; ++i) {
        const Chunk left = load_vector(out + 4 * i + lane_id() % 4),
                    right = load_vector(grad_out + 4 * i + lane_id() % 4);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          sum = fmaf(static_cast<float>(left.values[j]), static_cast<float>(right.values[j]), sum);
      }
      const RowStats stats{s_.p.lse[index] * kLog2e, warp_reduce_sum<4>(sum) - s_.b.grad_lse[index]};
      if (row == source && lane_id() % 4 == 0) s_.b.stats[index] = stats;
      return stats;
    }

    // Neighbouring lanes trade halves of two n8 tiles, so that each store fills whole sectors.
    PYOPS_DEVICE void store(const HeadTensor& tensor, const Sums (&sums)[kAtoms], float factor) const {
      const bool is_odd = lane_id() % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = first_ + row_of_element(2 * half);
        char* row = s_.template address<kOwnsQueries>(tensor, index) + is_odd * 16 + lane_id() % 4 / 2 * 8;
#pragma unroll
        for (int n8 = 0; n8 < kHeadDim / 8; n8 += 2) {
          const auto word = [&](int tile) {
            const float* pair = &sums[tile / 8][tile % 8][2 * half];
            return pack<T>(pair[0] * factor, pair[1] * factor);
          };
          const uint32_t left = word(n8), right = word(n8 + 1);
          const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
          if (index < s_.own.end) st_global(row + n8 * 16, is_odd ? uint2{traded, right} : uint2{left, traded});
        }
      }
    }

    const AttentionSweep& s_;
    int first_;            // the warp's first row or key
    Range unit_partners_;  // of the warps that multiply together
    Range partners_[2];    // of the lane's two
    RowStats stats_[2];
    Operand own_[2][kAtoms];
    Sums grad_scored_[kAtoms] = {};  // dQ or dK
    Sums grad_values_[kAtoms] = {};
  };
};

// The sweep of the queries comes first, since it leaves the rows' stats.
template <template <typename> class Products>
Status launch_attention_sweeps(const AttentionBackwardParams& b, Stream stream) {
  return visit_16_bit_type(b.forward.dtype, [&]<typename T>(T) {
    using enum Gradient;
    if (b.forward.cache.head_dim == 64) {
      PYOPS_TRY((AttentionSweep<Products<T>, 64, kQ>::launch(b, stream)));
      return AttentionSweep<Products<T>, 64, kKAndV>::launch(b, stream);
    }
    PYOPS_TRY((AttentionSweep<Products<T>, 128, kQ>::launch(b, stream)));
    PYOPS_TRY((AttentionSweep<Products<T>, 128, kK>::launch(b, stream)));
    return AttentionSweep<Products<T>, 128, kV>::launch(b, stream);
  });
}

Status launch_attention_sweeps_hopper(const AttentionBackwardParams& b, Stream stream);

}  // namespace pyops
