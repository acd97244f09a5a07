// The unit of work of every attention kernel.
//
// The query heads that share a KV head see the same keys, so they become rows of one matrix: row r of a sequence is
// head r % group_size of its token r / group_size. A tile is a run of such rows, with the keys that they can see.
#pragma once

#include "attention/attention.h"
#include "attention/mask.cuh"
#include "attention/softmax.cuh"

namespace pyops {

PYOPS_DEVICE int load_int(const char* address) { return *reinterpret_cast<const int32_t*>(address); }

// Where a sequence's bounds lie. A kernel that knows its sequence works this out before pdl_wait().
struct SequenceSource {
  int index;
  const char* q_begin;
  const char* q_end;
  const char* kv_begin;
  const char* kv_end;

  PYOPS_DEVICE SequenceSource(const AttentionParams& p, int index)
      : index(index),
        q_begin(p.q_offsets.at(index)),
        q_end(p.q_offsets.at(index + 1)),
        kv_begin(p.kv_starts.at(index)),
        kv_end(p.kv_ends.at(index)) {}

  PYOPS_DEVICE SequenceSource& settle() {
    q_begin = settled(q_begin), q_end = settled(q_end), kv_end = settled(kv_end);
    return *this;
  }
};

// Everything read from the caller's tensors is clamped, so that no contents lead a kernel out of bounds.
struct Sequence {
  int index;
  int q_begin = 0;
  int q_len;
  int kv_begin = 0;
  int kv_end;

  PYOPS_DEVICE Sequence(const AttentionParams& p, int index) : Sequence(p, SequenceSource(p, index)) {}
  PYOPS_DEVICE Sequence(const AttentionParams& p, const SequenceSource& source)
      : index(source.index), kv_end(p.kv_capacity) {
    int q_end = p.q_len;
    if (p.kv_ends) kv_end = load_int(source.kv_end);
    if (p.q_offsets) q_begin = load_int(source.q_begin), q_end = load_int(source.q_end);
    if (p.kv_starts) kv_begin = load_int(source.kv_begin);
    q_begin = clamp(q_begin, 0, p.num_tokens);
    q_len = clamp(q_end, q_begin, p.num_tokens) - q_begin;
    kv_begin = clamp(kv_begin, 0, p.kv_capacity);
    kv_end = clamp(kv_end, 0, p.kv_capacity);
  }
};

struct Query {
  int token;  // in its sequence
  int head;
};

struct alignas(16) Tile {
  int sequence;
  int kv_head;
  int q_begin;
  int first_position;  // the key that the sequence's first query sits on; past the last one without causality
  int first_row;
  int num_rows;   // 0 for no tile, and then the rest means nothing
  KeyRange keys;  // that any row sees

  Tile() = default;
  PYOPS_DEVICE Tile(const AttentionParams& p, const Sequence& s, int kv_head, int first_row, int max_rows)
      : sequence(s.index),
        kv_head(kv_head),
        q_begin(s.q_begin),
        first_position(s.kv_end - p.causal * s.q_len),
        first_row(first_row),
        num_rows(clamp(s.q_len * p.group_size.value - first_row, 0, max_rows)),
        keys{s.kv_begin, s.kv_end} {
    keys.begin = max(keys.begin, Mask{p.window}.first_key(last_key(p, 0)));
    keys.end = max(keys.begin, last_key(p, max_rows) + 1);
  }

  // Rows past the last repeat it: they are computed like any other, and not stored.
  PYOPS_DEVICE Query query(const AttentionParams& p, int row) const {
    row = max(0, first_row + min(row, num_rows - 1));
    return {p.group_size.quotient(row), kv_head * p.group_size.value + p.group_size.remainder(row)};
  }

  PYOPS_DEVICE int token_in_batch(const AttentionParams& p, int token) const {
    return sequence * p.q_len + q_begin + token;
  }

  PYOPS_DEVICE int last_key(const AttentionParams& p, int row) const {
    return Mask::last_key(first_position + query(p, row).token, keys.end);
  }

  // The keys that every row sees, counted from `origin`.
  PYOPS_DEVICE KeyRange unmasked(const AttentionParams& p, int origin = 0) const {
    return Mask{p.window}.seen_by_all(last_key(p, 0) - origin, keys.end - 1 - origin);
  }

  // Any row of a tree may see any node, and be as shallow as the root. The next three need this to have been called.
  PYOPS_DEVICE void span_tree(const AttentionParams& p, const Sequence& s) {
    keys = {max(Mask{p.window}.first_key(first_position), 0), s.kv_end};
  }

  PYOPS_DEVICE int num_nodes() const { return keys.end - first_position; }

  PYOPS_DEVICE KeyRange unmasked_in_tree(const AttentionParams& p) const {
    return Mask{p.window}.seen_by_all(first_position - 1, keys.end - 1);
  }

  PYOPS_DEVICE TreeNode tree_node(const AttentionParams& p, int row) const {
    const int count = min(num_nodes(), p.max_q_len);
    const auto marks_of = [&](int token) {
      const char* mark = p.tree.data + token_in_batch(p, token) * p.tree.token_stride + count * p.tree.node_stride;
      uint64_t marks = 0;
#pragma unroll 4
      for (int i = 0; i < count; ++i) marks = marks * 2 + (*(mark -= p.tree.node_stride) != 0);
      return marks;
    };
    const auto depth_of = [](uint64_t marks) { return max(__popcll(marks) - 1, 0); };

    uint64_t marks = marks_of(query(p, row).token);
    const int least_depth = Mask{p.window}.first_key(depth_of(marks));
    if (p.window < count) {
#pragma unroll 1
      for (int node = 0; node < count; ++node) marks &= ~(uint64_t{depth_of(marks_of(node)) < least_depth} << node);
    }
    return {marks, first_position, max(first_position + least_depth, 0)};
  }

  PYOPS_DEVICE char* address(const HeadTensor& q_or_out, Query query) const {
    return q_or_out.at(sequence, q_begin + query.token, query.head);
  }
};

PYOPS_DEVICE uint32_t load_sink_bits(const AttentionParams& p, const Tile& tile, int row) {
  return p.sinks ? load_bits(p.sinks, p.sinks_dtype, tile.query(p, row).head * p.sinks_stride) : 0;
}

// What ending a row takes. Kernels work this out while their loads are in flight, and keep it in shared memory.
struct alignas(16) RowTarget {
  char* out;  // null past the tile's last row
  int lse_index;
  float sink;

  RowTarget() = default;
  PYOPS_DEVICE RowTarget(const AttentionParams& p, const Tile& tile, int row, uint32_t sink_bits) {
    const Query query = tile.query(p, row);
    const int token = tile.token_in_batch(p, query.token);
    out = row < tile.num_rows ? tile.address(p.out, query) : nullptr;
    lse_index = token * p.group_size.value * p.cache.num_heads + query.head;
    sink = p.sinks ? bits_to_float(sink_bits, p.sinks_dtype) : -INFINITY;
  }

  // Returns the factor for the row's `out`. One of the threads that share the row stores its lse.
  PYOPS_DEVICE float finish(float row_max, float row_sum, bool stores_lse, float* lse) const {
    const Normalizer normalizer(row_max, row_sum, sink);
    if (out && lse && stores_lse) lse[lse_index] = normalizer.lse;
    return normalizer.factor;
  }
};

// Gives the packed tokens begin..end a constant result, shared among `num_threads` threads.
template <int kHeadDim>
PYOPS_DEVICE void fill_tokens(const AttentionParams& p, int begin, int end, uint32_t bits, float lse, int thread,
                              int num_threads) {
  constexpr int kChunks = kHeadDim / 8;
  const int num_heads = p.group_size.value * p.cache.num_heads, chunk = thread % kChunks;
#pragma unroll 1
  for (int row = begin * num_heads + thread / kChunks; row < end * num_heads; row += num_threads / kChunks) {
    reinterpret_cast<uint4*>(p.out.at(0, row / num_heads, row % num_heads))[chunk] = {bits, bits, bits, bits};
    if (p.lse && chunk == 0) p.lse[row] = lse;
  }
}

// The packed rows that belong to no sequence: zeros, with an lse of -inf.
struct Padding {
  int first_used = 0;
  int end_of_used;

  PYOPS_DEVICE explicit Padding(const AttentionParams& p) : end_of_used(p.num_tokens) {
    if (p.q_offsets) first_used = load_int(p.q_offsets.at(0)), end_of_used = load_int(p.q_offsets.at(p.batch));
  }

  // The first `block_threads` threads of every block call this. The first blocks do the work.
  template <int kHeadDim>
  PYOPS_DEVICE void clear(const AttentionParams& p, int block_threads) const {
    const int num_blocks = min(gridDim.x, 256);
    if ((first_used <= 0 && end_of_used >= p.num_tokens) || blockIdx.x >= num_blocks) return;
#pragma unroll 1
    for (int before = 0; before < 2; ++before) {
      fill_tokens<kHeadDim>(p, before ? 0 : clamp(end_of_used, 0, p.num_tokens),
                            before ? clamp(first_used, 0, p.num_tokens) : p.num_tokens, 0, -INFINITY,
                            blockIdx.x * block_threads + threadIdx.x, num_blocks * block_threads);
    }
  }
};

}  // namespace pyops
