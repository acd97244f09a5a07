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
#include "attention/kernels.cuh"
#include "common/sweep.cuh"

namespace pyops {

// A block's rows or keys, and a step's keys or rows: as many as a consumer's registers hold. Under GPT-OSS's window,
// 192 rows see 151 keys, which is two steps.
struct SweepShape {
  int rows, step, stages, registers;
};

constexpr SweepShape shape_of_sweep(bool is_hopper, int head_dim, bool owns_queries) {
  if (!is_hopper)
    return head_dim == 64 ? SweepShape{64, 64, 3} : owns_queries ? SweepShape{64, 64, 2} : SweepShape{64, 32, 3};
  if (head_dim == 64) return owns_queries ? SweepShape{192, 80, 4, 160} : SweepShape{128, 112, 4, 232};
  return owns_queries ? SweepShape{128, 96, 3, 232} : SweepShape{128, 64, 4, 232};
}

template <typename Products, int kHeadDim, bool kOwnsQueries>
struct AttentionSweep {
  using T = typename Products::T;
  static constexpr SweepShape kShape = shape_of_sweep(Products::kIsHopper, kHeadDim, kOwnsQueries);
  static constexpr int kRows = kShape.rows, kStep = kShape.step, kStages = kShape.stages, kRegisters = kShape.registers;
  static constexpr int kAtoms = kHeadDim / kAtomSide;

  struct Params : AttentionBackwardParams {
    FastDivmod num_kv_heads, tiles_per_sequence;
  };

  // A pair is Q and dO, or K and V.
  struct Shared {
    char own[2][kAtoms][kRows * kAtomRowBytes];
    char stages[kStages][2][kAtoms][kStep * kAtomRowBytes];
    RowStats stats[kStages][kOwnsQueries ? 1 : kStep];
  };

  // Packed document b has the tiles from number offsets[b] * per_token / kRows + b, which leaves each enough room.
  static constexpr int per_token(const AttentionParams& p) { return kOwnsQueries ? p.group_size.value : 1; }

  static Status launch(const AttentionBackwardParams& b, Stream stream) {
    const AttentionParams& p = b.forward;
    const int per_sequence = ceil_div(kOwnsQueries ? p.q_len * p.group_size.value : p.kv_capacity, kRows);
    const int num_tiles =
        p.q_offsets && p.batch > 0 ? p.num_tokens * per_token(p) / kRows + p.batch : p.batch * per_sequence;
    if (num_tiles == 0) return cudaSuccess;
    const Params params{b, FastDivmod(p.cache.num_heads), FastDivmod(std::max(per_sequence, 1))};
    return Products::template launch<AttentionSweep>(params, num_tiles * p.cache.num_heads, stream);
  }

  const Params& b;
  const AttentionParams& p;
  Shared& shared;
  int kv_head;
  int number;  // of the tile. The longest come first: later rows, and earlier keys.
  Band band;
  Range own;       // whose gradients the block stores
  Range involved;  // those of them that are loaded. Keys that no row sees may hold NaN, and become zeros.
  Range swept;
  bool exists;
  int num_steps;

  PYOPS_DEVICE AttentionSweep(const Params& b, Shared& shared)
      : b(b),
        p(b.forward),
        shared(shared),
        kv_head(b.num_kv_heads.remainder(blockIdx.x)),
        number(b.num_kv_heads.quotient(kOwnsQueries ? gridDim.x - 1 - blockIdx.x : blockIdx.x)),
        band(p, find_sequence()) {
    const Range all = kOwnsQueries  ? band.rows(p)
                      : p.q_offsets ? Range{band.kv_begin, band.kv_end}
                                    : Range{0, p.kv_capacity};
    const int within = number - first_number(band.index), first = all.begin + within * kRows;
    own = Range{first, first + kRows} & all;
    exists = !own.is_empty();
    involved = kOwnsQueries ? own : own & band.keys_seen_by(p, band.rows(p));
    swept = partners(involved);
    num_steps = swept.is_empty() ? 0 : ceil_div(swept.end - swept.begin, kStep);
  }

  PYOPS_DEVICE int first_number(int sequence) const {
    if (!p.q_offsets) return sequence * b.tiles_per_sequence.value;
    return clamp(load_int(p.q_offsets.at(sequence)), 0, p.num_tokens) * per_token(p) / kRows + sequence;
  }

  PYOPS_DEVICE int find_sequence() const {
    if (!p.q_offsets) return b.tiles_per_sequence.quotient(number);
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

  PYOPS_DEVICE RowStats* stats(int row) const {
    const auto [token, head] = query(row);
    return b.stats + (head * p.num_tokens + band.index * p.q_len + token);
  }

  template <bool kIsRow>
  PYOPS_DEVICE char* address(const HeadTensor& tensor, int index) const {
    const auto [token, head] = kIsRow ? query(index) : Query{index, kv_head};
    return tensor.at(band.index, token, head);
  }

  struct Loader {
    const AttentionSweep& s;

    PYOPS_DEVICE explicit Loader(const AttentionSweep& s) : s(s) {}

    PYOPS_DEVICE void load(int step, int stage) const {
      // Hidden from the compiler, which would keep a running address for each row, and spill.
      const int first = settled(s.swept.begin + step * kStep), i = threadIdx.x % kLoaderThreads;
      const auto copy = [&](int which, const HeadTensor& tensor) {
        copy_rows<kStep, kAtoms>(shared_address(s.shared.stages[stage][which]), s.swept.end - first,
                                 [&](int row) { return s.template address<!kOwnsQueries>(tensor, first + row); });
      };
      if constexpr (kOwnsQueries) {
        copy(0, s.p.cache.k), copy(1, s.p.cache.v);
      } else {
        copy(0, s.p.q), copy(1, s.b.grad_out);
        if (i < kStep)
          cp_async_8_bytes(shared_address(&s.shared.stats[stage][i]), s.stats(min(first + i, s.swept.end - 1)));
      }
    }
  };

  class Consumer {
   public:
    PYOPS_DEVICE explicit Consumer(const AttentionSweep& s) : s_(s), first_(first_row_of_warp()) {
      Quarters scored, other, out;
      fetch(scored, kOwnsQueries ? s.p.q : s.p.cache.k), fetch(other, kOwnsQueries ? s.b.grad_out : s.p.cache.v);
      if constexpr (kOwnsQueries) fetch(out, s.p.out), fetch_lse(0), fetch_lse(1);

      const auto partners = [&](int first, int count) { return s.partners(Range{first, first + count} & s.involved); };
      unit_partners_ = partners(s.own.begin + unit_row(), Products::kUnitRows);
      partners_[0] = partners(index(0), 1), partners_[1] = partners(index(1), 1);

      keep(0, scored), keep(1, other);
      if constexpr (kOwnsQueries) finish_stats(out, other);
      __syncwarp();
    }

    PYOPS_DEVICE void consume(int step, int stage) {
      const int first = s_.swept.begin + step * kStep;
      if ((Range{first, first + kStep} & unit_partners_).is_empty()) return;
      const RowStats* columns = s_.shared.stats[stage];
      const auto stats = [&](int n8, int i) -> const RowStats& {
        return kOwnsQueries ? stats_[i / 2] : columns[column_of_element(n8, i)];
      };

      // P's exponentials overlap the product for dP.
      Scores p, ds;
      Products::begin();
      multiply_own(p, 0, stage), multiply_own(ds, 1, stage);
      Products::template wait<1>(p);
      const float scale = s_.p.scale * kLog2e;
      for_elements([&](int n8, int i) { p[n8][i] = ex2_approx(fmaf(p[n8][i], scale, -stats(n8, i).lse)); });
      if (!__all_sync(kAllLanes, (partners_[0] & partners_[1]).holds(first, kStep))) {
        const auto bits = [&](Range range) {
          return columns_before(range.end - first) & ~columns_before(range.begin - first);
        };
        const uint32_t seen[] = {bits(partners_[0]), bits(partners_[1])};
        for_elements([&](int n8, int i) { p[n8][i] = seen[i / 2] >> (2 * n8 + i % 2) & 1 ? p[n8][i] : 0; });
      }
      Products::wait(ds);
      for_elements([&](int n8, int i) { ds[n8][i] = p[n8][i] * (ds[n8][i] - stats(n8, i).delta); });

      uint32_t weights[kGradients][kStep / 16][4];
      round_operand<T>(weights[0], ds);
      if constexpr (!kOwnsQueries) round_operand<T>(weights[1], p);
      Products::begin(gradients_, weights);
#pragma unroll
      for (int i = 0; i < kGradients * kAtoms; ++i) {
        const int which = i / kAtoms, atom = i % kAtoms;
        Products::template add<true>(gradients_[which][atom], weights[which],
                                     shared_address(s_.shared.stages[stage][which][atom]));
      }
      Products::commit();
      Products::wait(gradients_, weights);
    }

    PYOPS_DEVICE void finish() const {
      store(kOwnsQueries ? s_.b.grad_q : s_.b.grad_k, gradients_[0], s_.p.scale);
      if constexpr (!kOwnsQueries) store(s_.b.grad_v, gradients_[1], 1);
    }

   private:
    static constexpr int kGradients = kOwnsQueries ? 1 : 2;
    using Scores = float[kStep / 8][4];
    using Quarters = uint4[2][kHeadDim / 32];  // of the lane's two rows or keys, which four lanes share

    PYOPS_DEVICE int unit_row() const { return first_ / Products::kUnitRows * Products::kUnitRows; }
    PYOPS_DEVICE int index(int half) const { return s_.own.begin + first_ + row_of_element(2 * half); }

    PYOPS_DEVICE void fetch(Quarters& quarters, const HeadTensor& tensor) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto* row = reinterpret_cast<const uint4*>(s_.template address<kOwnsQueries>(tensor, index(half)));
#pragma unroll
        for (int i = 0; i < kHeadDim / 32; ++i)
          quarters[half][i] = s_.involved.holds(index(half)) ? row[4 * i + lane_id() % 4] : uint4{};
      }
    }

    PYOPS_DEVICE void keep(int which, const Quarters& quarters) const {
#pragma unroll
      for (int i = 0; i < kHeadDim / 16; ++i) {
        const uint32_t atom = shared_address(s_.shared.own[which][i / 4]);
        st_shared_v4(chunk_address(atom, first_ + row_of_element(i % 2 * 2), i / 2 * 4 + lane_id() % 4),
                     quarters[i % 2][i / 2]);
      }
    }

    PYOPS_DEVICE void fetch_lse(int half) {
      const int at = s_.lse_index(min(index(half), s_.own.end - 1));
      stats_[half] = {s_.p.lse[at], -s_.b.grad_lse[at]};  // which finish_stats() completes
    }

    PYOPS_DEVICE void finish_stats(const Quarters& out, const Quarters& grad_out) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        using Values = Vector<T, kHeadDim / 4>;
        const Values &left = reinterpret_cast<const Values&>(out[half]),
                     &right = reinterpret_cast<const Values&>(grad_out[half]);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kHeadDim / 4; ++i)
          sum = fmaf(static_cast<float>(left.values[i]), static_cast<float>(right.values[i]), sum);
        stats_[half] = {stats_[half].lse * kLog2e, stats_[half].delta + warp_reduce_sum<4>(sum)};
        if (index(half) < s_.own.end && lane_id() % 4 == 0) *s_.stats(index(half)) = stats_[half];
      }
    }

    // Starts c = one of the warp's pair, times the transpose of its partner in the stage.
    PYOPS_DEVICE void multiply_own(Scores& c, int which, int stage) const {
      const uint32_t own = shared_address(s_.shared.own[which]) + unit_row() * kAtomRowBytes;
      Products::template multiply<kRows, kAtoms>(c, own, shared_address(s_.shared.stages[stage][which]));
      Products::commit();
    }

    static PYOPS_DEVICE void for_elements(auto visit) {
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) visit(i / 4, i % 4);
    }

    // A bit for each of a step's columns that this lane holds, two in every eight, and that comes before `end`.
    static PYOPS_DEVICE uint32_t columns_before(int end) {
      static_assert(kStep < 128);
      const int span = clamp(end - column_of_element(0, 0), 0, kStep);
      return (1u << (span / 8 * 2 + min(span % 8, 2))) - 1;
    }

    // Neighbouring lanes trade halves of two n8 tiles, so that each store fills whole sectors.
    PYOPS_DEVICE void store(const HeadTensor& tensor, const Sums (&sums)[kAtoms], float factor) const {
      const bool is_odd = lane_id() % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint2 parts[kHeadDim / 16];
#pragma unroll
        for (int i = 0; i < kHeadDim / 16; ++i) {
          const auto word = [&](int n8) {
            const float* pair = &sums[n8 / 8][n8 % 8][2 * half];
            return pack<T>(pair[0] * factor, pair[1] * factor);
          };
          const uint32_t left = word(2 * i), right = word(2 * i + 1);
          const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
          parts[i] = is_odd ? uint2{traded, right} : uint2{left, traded};
        }
        if (index(half) >= s_.own.end) continue;
        char* row = s_.template address<kOwnsQueries>(tensor, index(half)) + is_odd * 16 + lane_id() % 4 / 2 * 8;
#pragma unroll
        for (int i = 0; i < kHeadDim / 16; ++i) st_global(row + i * 32, parts[i]);
      }
    }

    const AttentionSweep& s_;
    int first_;            // the warp's first row or key, in the tile
    Range unit_partners_;  // of the warps that multiply together
    Range partners_[2];    // of the lane's two
    RowStats stats_[2] = {};
    Sums gradients_[kGradients][kAtoms] = {};  // dQ, or dK and dV
  };
};

// The sweep of the queries comes first, since it leaves the rows' stats.
template <template <typename> class Products>
Status launch_attention_sweeps(const AttentionBackwardParams& b, Stream stream) {
  return visit_head_type(b.forward, [&]<typename T>(T, auto head_dim, auto) {
    PYOPS_TRY((AttentionSweep<Products<T>, head_dim, true>::launch(b, stream)));
    return AttentionSweep<Products<T>, head_dim, false>::launch(b, stream);
  });
}

Status launch_attention_sweeps_hopper(const AttentionBackwardParams& b, Stream stream);

}  // namespace pyops
