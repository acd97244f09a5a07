// The unit of work of every attention kernel.
//
// The query heads that share a KV head see the same keys, so they become rows of one matrix: row r of a sequence is
// head r % group_size of its token r / group_size. A tile is a run of such rows, with the keys that they can see.
#pragma once

#include "attention/attention.h"
#include "common/numeric.cuh"

namespace pyops {

PYOPS_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

PYOPS_DEVICE int load_int(const char* address) { return *reinterpret_cast<const int32_t*>(address); }

// Where a sequence's bounds lie. A kernel that knows its sequence works this out before it waits.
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
  int first_position;  // the key that the sequence's first query sits on
  int first_row;
  int num_rows;  // 0 for no tile, and then the rest means nothing
  int key_begin;
  int key_end;

  Tile() = default;
  PYOPS_DEVICE Tile(const AttentionParams& p, const Sequence& s, int kv_head, int first_row, int max_rows)
      : sequence(s.index),
        kv_head(kv_head),
        q_begin(s.q_begin),
        first_position(s.kv_end - s.q_len),
        first_row(first_row),
        num_rows(clamp(s.q_len * p.group_size.value - first_row, 0, max_rows)) {
    key_begin = max(s.kv_begin, position(p, 0) - p.window + 1);
    key_end = max(key_begin, position(p, max_rows) + 1);
  }

  // Rows past the last repeat it: they are computed like any other, and not stored.
  PYOPS_DEVICE Query query(const AttentionParams& p, int row) const {
    row = max(0, first_row + min(row, num_rows - 1));
    return {p.group_size.quotient(row), kv_head * p.group_size.value + p.group_size.remainder(row)};
  }

  // The last key that a row sees.
  PYOPS_DEVICE int position(const AttentionParams& p, int row) const { return first_position + query(p, row).token; }

  // Every row sees the keys between these two.
  PYOPS_DEVICE int unmasked_begin(const AttentionParams& p) const { return key_end - p.window; }
  PYOPS_DEVICE int unmasked_end(const AttentionParams& p) const { return position(p, 0) + 1; }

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
    const int token = tile.sequence * p.q_len + tile.q_begin + query.token;
    out = row < tile.num_rows ? tile.address(p.out, query) : nullptr;
    lse_index = token * p.group_size.value * p.cache.num_heads + query.head;
    sink = p.sinks ? bits_to_float(sink_bits, p.sinks_dtype) : -INFINITY;
  }
};

// Numbers the prefill tiles of a batch without knowing its lengths. Packed sequence b starts at number
// q_offsets[b] * group_size / kRows + b, which leaves each enough room and wastes at most one number on each.
template <int kRows>
struct PrefillTileScheduler {
  FastDivmod num_kv_heads;
  FastDivmod tiles_per_sequence;  // without q_offsets
  int count;
  int decoded_q_len;  // sequences of at most this many queries are left out

  PrefillTileScheduler(const AttentionParams& p, int decoded_q_len)
      : num_kv_heads(p.cache.num_heads),
        tiles_per_sequence(ceil_div(p.max_q_len * p.group_size.value, kRows)),
        decoded_q_len(decoded_q_len) {
    const int packed_tiles = p.num_tokens * p.group_size.value / kRows + p.batch;
    count = p.batch == 0 ? 0 : (p.q_offsets ? packed_tiles : tiles_per_sequence.value * p.batch) * p.cache.num_heads;
  }

  PYOPS_DEVICE int number_of(int index) const { return num_kv_heads.quotient(count - 1 - index); }

  // A whole warp calls this. Later rows see more keys, so they come first; KV heads vary fastest, so that blocks
  // running together read neighbouring memory.
  PYOPS_DEVICE Tile operator()(const AttentionParams& p, int index) const {
    const int number = number_of(index);
    const auto first_number = [&](int q_begin, int sequence) {
      return q_begin * p.group_size.value / kRows + sequence;
    };

    int found = p.q_offsets ? 0 : tiles_per_sequence.quotient(number);
    for (int span = p.q_offsets ? p.batch : 1; span > 1;) {  // a 32-way search
      span = ceil_div(span, 32);
      const int probe = found + static_cast<int>(threadIdx.x % 32) * span;
      const bool reached =
          probe < p.batch && first_number(clamp(load_int(p.q_offsets.at(probe)), 0, p.num_tokens), probe) <= number;
      found += span * (31 - __clz(__ballot_sync(kAllLanes, reached) | 1));
    }

    const Sequence sequence(p, found);
    const int within =
        number - (p.q_offsets ? first_number(sequence.q_begin, found) : found * tiles_per_sequence.value);
    Tile tile(p, sequence, num_kv_heads.remainder(index), within * kRows, kRows);
    if (within < 0 || sequence.q_len <= decoded_q_len) tile.num_rows = 0;
    return tile;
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
