// The products of the MXFP4 experts' backward pass. For a slot with routing weight w, whose token has x and dy:
//
//   first sweep:   (gate, up) = gate_up x + bias               u = down^T dy
//                  d(gate, up) = swiglu'(gate, up) * w u       dw += u . activations
//   second sweep:  term = gate_up^T d(gate, up)
//
// In each, a block owns a group of one expert's positions and three atoms of columns. A transposed product sums across
// MXFP4 blocks, so weights cannot stay in registers as they do in the forward pass. The loader decodes them into shared
// memory instead, one block of each atom to a thread.
#pragma once

#include "common/sweep.cuh"
#include "experts/backward/backward.h"
#include "experts/expert_kernels.cuh"

namespace pyops {

constexpr int kWeightAtoms = 3;

// A block of weights on its way from global to shared memory.
template <typename T>
class WeightBlock {
 public:
  // Zeros outside the matrix.
  PYOPS_DEVICE void fetch(const Projection& matrix, int expert, int row, int block) {
    words_ = {}, scale_ = 0;
    if (row >= matrix.num_rows || block >= matrix.num_blocks) return;
    const int64_t index = (int64_t{expert} * matrix.num_rows + row) * matrix.num_blocks + block;
    words_ = reinterpret_cast<const uint4*>(matrix.blocks)[index], scale_ = matrix.scales[index];
  }

  // The weights as T holds them, in their own order. Two products reach every scale that it can.
  PYOPS_DEVICE void store(uint32_t atom, int row, int block) const {
    constexpr uint32_t kToValues = Mxfp4<T>::kHalf ? 0x74007400 : 0x7e807e80;  // 2^14 or 2^126
    const float scale = __uint_as_float(scale_ << 23 | (scale_ == 0 || scale_ == 255) << 22);
    const uint32_t factor = pack<T>(scale, scale), words[] = {words_.x, words_.y, words_.z, words_.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t pairs[4];
      Mxfp4<T>::decode(pairs, words[i], kToValues);
      const auto two = [&](int first, uint32_t halves) {
        return multiply_pairs<T>(__byte_perm(pairs[first], pairs[first + 1], halves), factor);
      };
      st_shared_v4(chunk_address(atom, row, 4 * block + i),
                   {two(0, 0x5410), two(2, 0x5410), two(0, 0x7632), two(2, 0x7632)});
    }
  }

 private:
  uint4 words_;
  uint32_t scale_;
};

// In the first sweep, the atoms are the gates, the ups and u of 64 activations. In the second, 192 columns of the term.
template <typename Products, bool kIsFirst>
struct ExpertsSweep {
  using Params = ExpertsBackwardParams;
  using T = typename Products::T;
  static constexpr int kRows = Products::kIsHopper ? 128 : 64, kInputs = kIsFirst ? 2 : 1, kRegisters = 168;
  static constexpr int kColumns = kIsFirst ? kAtomSide : kWeightAtoms * kAtomSide;  // of a tile
  static constexpr int kStages = Products::kIsHopper ? 5 - kInputs : 2;

  struct Stage {
    char inputs[kInputs][kRows * kAtomRowBytes];  // x and dy, or d(gate, up)
    char weights[kWeightAtoms][kSquareAtomBytes];
  };

  struct Shared {
    Stage stages[kStages];
    Groups<kRows> groups;
    Target targets[kRows];
  };

  static constexpr int num_tiles(const ExpertsParams& p) {
    return ceil_div(kIsFirst ? p.gate_up.num_rows / 2 : p.down.num_rows, kColumns);
  }
  static Status launch(const Params& b, Stream stream) {
    const int most_groups = b.forward.num_experts + b.forward.num_slots / kRows;
    return Products::template launch<ExpertsSweep>(b, most_groups * num_tiles(b.forward), stream);
  }

  const Params& b;
  const ExpertsParams& p;
  Shared& shared;
  int tile;
  int depth;  // of the sums
  int num_steps;
  bool exists;
  Group group;

  PYOPS_DEVICE ExpertsSweep(const Params& b, Shared& shared)
      : b(b),
        p(b.forward),
        shared(shared),
        tile(blockIdx.x % num_tiles(p)),
        depth(kIsFirst ? p.down.num_rows : p.gate_up.num_rows),
        num_steps(ceil_div(depth, kAtomSide)) {
    const int index = blockIdx.x / num_tiles(p);
    shared.groups.plan(p);
    exists = index < shared.groups.count();
    if (!exists) return;
    group = shared.groups.find(index, p.num_experts);
    if (threadIdx.x < group.count) shared.targets[threadIdx.x] = Target::of(p, group.first + threadIdx.x);
    __syncthreads();
  }

  class Loader {
   public:
    PYOPS_DEVICE explicit Loader(const ExpertsSweep& s) : s_(s) {
#pragma unroll
      for (int round = 0; round < kRows / kRoundRows; ++round) {
        const int place = min(round * kRoundRows + threadIdx.x % kLoaderThreads / 8, s.group.count - 1);
        rows_[round] = kIsFirst ? s.p.top_k.quotient(s.shared.targets[place].slot) : s.group.first + place;
      }
      fetch(0);
    }

    PYOPS_DEVICE void load(int step, int index) {
      const WeightBlock<T> blocks[] = {blocks_[0], blocks_[1], blocks_[2]};
      fetch(step + 1);  // a whole step before their use

      Stage& stage = s_.shared.stages[index];
      const int column = step * kAtomSide;
      const int count = column + static_cast<int>(threadIdx.x % 8) * 8 < s_.depth ? s_.group.count : 0;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        const auto* input = static_cast<const T*>(!kIsFirst ? s_.b.grad_gate_up : i == 0 ? s_.p.x : s_.b.grad_out);
        copy_rows<kRows, 1>(shared_address(stage.inputs[i]), count, [&](int place) {
          return reinterpret_cast<const char*>(input + column) + uint64_t{rows_[place / kRoundRows]} * (2u * s_.depth);
        });
      }
#pragma unroll
      for (int atom = 0; atom < kWeightAtoms; ++atom)
        blocks[atom].store(shared_address(stage.weights[atom]), row(), block());
    }

   private:
    static constexpr int kRoundRows = kLoaderThreads / 8;  // that copy_rows moves at a time

    static PYOPS_DEVICE int row() { return threadIdx.x % kLoaderThreads / 2; }
    static PYOPS_DEVICE int block() { return threadIdx.x % 2; }

    PYOPS_DEVICE void fetch(int step) {
      const ExpertsParams& p = s_.p;
      const int expert = s_.group.expert, tile = s_.tile;
#pragma unroll
      for (int atom = 0; atom < kWeightAtoms; ++atom) {
        if (!kIsFirst) {
          blocks_[atom].fetch(p.gate_up, expert, step * kAtomSide + row(), 2 * (tile * kWeightAtoms + atom) + block());
        } else if (atom < 2) {
          blocks_[atom].fetch(p.gate_up, expert, 2 * (tile * kAtomSide + row()) + atom, 2 * step + block());
        } else {
          blocks_[atom].fetch(p.down, expert, step * kAtomSide + row(), 2 * tile + block());
        }
      }
    }

    const ExpertsSweep& s_;
    uint32_t rows_[kRows / kRoundRows];  // of the inputs, that this thread copies
    WeightBlock<T> blocks_[kWeightAtoms];
  };

  class Consumer {
   public:
    PYOPS_DEVICE explicit Consumer(const ExpertsSweep& s) : s_(s), first_(first_row_of_warp()) {}

    PYOPS_DEVICE void consume(int, int index) {
      if (first_ / Products::kUnitRows * Products::kUnitRows >= s_.group.count) return;
      const Stage& stage = s_.shared.stages[index];
      Operand inputs[kInputs];
#pragma unroll
      for (int i = 0; i < kInputs; ++i)
        load_operand(inputs[i], shared_address(stage.inputs[i]) + first_ * kAtomRowBytes);
      Products::begin(sums_, inputs);
      Products::template add<!kIsFirst>(sums_[0], inputs[0], shared_address(stage.weights[0]));
      Products::template add<!kIsFirst>(sums_[1], inputs[0], shared_address(stage.weights[1]));
      Products::template add<true>(sums_[2], inputs[kInputs - 1], shared_address(stage.weights[2]));
      Products::commit();
      Products::wait(sums_, inputs);
    }

    PYOPS_DEVICE void finish() const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int place = first_ + row_of_element(2 * half);
        const bool is_here = place < s_.group.count;
        const Target target = s_.shared.targets[is_here ? place : 0];
        if constexpr (kIsFirst) {
          const float sum = warp_reduce_sum<4>(is_here ? store_grad_gate_up(half, place, target.weight) : 0);
          if (is_here && lane_id() % 4 == 0) s_.b.weight_terms[int64_t{target.slot} * num_tiles(s_.p) + s_.tile] = sum;
        } else if (is_here) {
          store_term(half, target.slot);
        }
      }
    }

   private:
    // Returns this lane's part of u . activations.
    PYOPS_DEVICE float store_grad_gate_up(int half, int place, float weight) const {
      const ExpertsParams& p = s_.p;
      const int64_t rows = p.gate_up.num_rows;
      T* grads = static_cast<T*>(s_.b.grad_gate_up) + (s_.group.first + place) * rows;
      float sum = 0;
#pragma unroll
      for (int n8 = 0; n8 < 8; ++n8) {
        const int row = 2 * (s_.tile * kColumns + column_of_element(n8, 0));
        if (row >= rows) break;
        uint32_t words[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          BiasPair biases;
          biases.load(p.gate_up, s_.group.expert * rows + row + 2 * i);
          const float2 bias = biases.values(p.gate_up);
          const int element = 2 * half + i;
          const float gate = sums_[0][n8][element] + bias.x, up = sums_[1][n8][element] + bias.y;
          const float u = sums_[2][n8][element], grad = u * weight;
          const float capped = clamp(gate, -FLT_MAX, p.limit), linear = clamp(up, -p.limit, p.limit) + 1;
          const float sigmoid = rcp_approx(1 + ex2_approx(capped * (-kLog2e * p.alpha))), glu = capped * sigmoid;
          sum = fmaf(u, static_cast<float>(static_cast<T>(glu * linear)), sum);
          words[i] = pack<T>(gate > p.limit ? 0 : grad * linear * (sigmoid + p.alpha * glu * (1 - sigmoid)),
                             fabsf(up) > p.limit ? 0 : grad * glu);
        }
        st_global(grads + row, uint2{words[0], words[1]});
      }
      return sum;
    }

    PYOPS_DEVICE void store_term(int half, int slot) const {
      const int hidden = s_.p.down.num_rows;
#pragma unroll
      for (int n8 = 0; n8 < kColumns / 8; ++n8) {
        const int column = s_.tile * kColumns + column_of_element(n8, 0);
        const float* pair = &sums_[n8 / 8][n8 % 8][2 * half];
        if (column < hidden) st_global(s_.b.terms + int64_t{slot} * hidden + column, float2{pair[0], pair[1]});
      }
    }

    const ExpertsSweep& s_;
    int first_;  // the warp's first place
    Sums sums_[kWeightAtoms] = {};
  };
};

template <template <typename> class Products>
Status launch_experts_sweeps(const ExpertsBackwardParams& b, Stream stream) {
  return visit_16_bit_type(b.forward.dtype, [&]<typename T>(T) {
    PYOPS_TRY((ExpertsSweep<Products<T>, true>::launch(b, stream)));
    return ExpertsSweep<Products<T>, false>::launch(b, stream);
  });
}

Status launch_experts_sweeps_hopper(const ExpertsBackwardParams& b, Stream stream);

}  // namespace pyops
