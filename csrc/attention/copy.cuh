// Moves rows of heads between global and shared memory.
//
// A shared tile of kRows rows is cut into swizzle atoms, each 128 bytes of every row, one after the other.
#pragma once

#include "attention/tile.cuh"
#include "common/swizzle.cuh"

namespace pyops {

constexpr int kGroupBytes = 16 * kAtomRowBytes;  // 16 rows of an atom

PYOPS_DEVICE uint32_t chunk_address(uint32_t atom, int row, int chunk) {
  return atom + row * kAtomRowBytes + swizzle(row, chunk);
}

// The address `chunks` further along the row, given one in its first `chunks` (a power of two, or sums of such).
PYOPS_DEVICE uint32_t skip_chunks(uint32_t address, int chunks) { return address ^ swizzle(0, chunks); }

// This lane's address for ldmatrix or stmatrix, of the first 16 rows and 16 columns from `rows`.
PYOPS_DEVICE uint32_t fragment_address(uint32_t rows) {
  return chunk_address(rows, threadIdx.x % 16, threadIdx.x % 32 / 16);
}

// Moves that on to a later slice of 16 columns.
PYOPS_DEVICE uint32_t slice_address(uint32_t fragment, int slice, int atom_bytes) {
  return skip_chunks(fragment, slice % 4 * 2) + slice / 4 * atom_bytes;
}

// A copy of kRows rows by kThreads threads. Eight lanes move a row, a whole cache line to an instruction, and then the
// row kThreads / 8 further on. Finding a row takes more work than moving it, so each of the eight finds a different
// one, and they share the addresses by shuffle.
template <int kRows, int kThreads>
struct RowCopy {
  static constexpr int kStride = kThreads / 8;
  static constexpr int kRounds = kRows / kStride;
  static constexpr int kFinds = ceil_div(kRounds, 8);  // rows that a lane finds
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;
  static_assert(kRows % kStride == 0);

  const char* found[kFinds];

  // `find(i)` gives the global address of row_to_find(i).
  template <typename Find>
  PYOPS_DEVICE explicit RowCopy(Find find) {
#pragma unroll
    for (int i = 0; i < kFinds; ++i) found[i] = find(i);
  }

  static PYOPS_DEVICE int chunk() { return threadIdx.x % 8; }
  static PYOPS_DEVICE int row(int round) { return threadIdx.x % kThreads / 8 + round * kStride; }
  static PYOPS_DEVICE int row_to_find(int i) { return row(min(i * 8 + chunk(), kRounds - 1)); }

  PYOPS_DEVICE const char* source(int round) const {
    return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(found[round / 8]), round % 8, 8));
  }

  static PYOPS_DEVICE uint32_t address(uint32_t atom, int round, int chunk) {
    return skip_chunks(chunk_address(atom, row(0), chunk), round * kStride) + round * kStride * kAtomRowBytes;
  }

  template <int kAtoms>
  PYOPS_DEVICE void load(uint32_t tile) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* from = source(round) + chunk() * 16;
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom)
        cp_async(address(tile, round, chunk()) + atom * kAtomBytes, from + atom * kAtomRowBytes);
    }
  }
};

// Starts copying the queries of kRows rows of a tile, from `first_row` on.
template <int kHeadDim, int kRows, int kThreads>
PYOPS_DEVICE void load_queries(const AttentionParams& p, const Tile& tile, int first_row, uint32_t destination) {
  using Copy = RowCopy<kRows, kThreads>;
  const Copy copy([&](int i) { return tile.address(p.q, tile.query(p, first_row + Copy::row_to_find(i))); });
  copy.template load<kHeadDim / 64>(destination);
}

PYOPS_DEVICE const char* table_entry(const AttentionParams& p, uint32_t sequence, int key) {
  return p.page_table.at(p.cache.page_size.quotient(key)) + sequence * p.page_table_row_bytes;
}

// Copies kKeys keys and their values into a stage, in two steps so that the page table's latency can hide between them.
// Keys outside the tile's range are padding, which Mask hides. They repeat the nearest one inside, since stale memory
// could hold NaN, and p = 0 would not cancel that.
template <int kHeadDim, int kKeys, int kThreads>
class KvLoader {
  using Copy = RowCopy<kKeys, kThreads>;
  static constexpr int kAtoms = kHeadDim / 64;

 public:
  static constexpr int kAtomBytes = Copy::kAtomBytes;
  static constexpr int kTileBytes = kAtoms * kAtomBytes;  // of K or of V in 16 bits

  // The tile must have a key.
  PYOPS_DEVICE void look_up(const AttentionParams& p, const Tile& tile, int first_key) {
#pragma unroll
    for (int i = 0; i < Copy::kFinds; ++i) {
      const int key = clamp(first_key + Copy::row_to_find(i), tile.keys.begin, tile.keys.end - 1);
      pages_[i] = p.page_table ? load_int(table_entry(p, tile.sequence, key)) : tile.sequence;
      slots_[i] = p.page_table ? p.cache.page_size.remainder(key) : key;
    }
  }

  // 16-bit rows: a tile of K, then one of V.
  PYOPS_DEVICE void load_k(const AttentionParams& p, const Tile& tile, uint32_t stage) const {
    rows_of(p.cache.k, p, tile).template load<kAtoms>(stage);
  }
  PYOPS_DEVICE void load_v(const AttentionParams& p, const Tile& tile, uint32_t stage) const {
    rows_of(p.cache.v, p, tile).template load<kAtoms>(stage + kTileBytes);
  }

  // FP8 rows, as one tile: chunks 0 to 3 of an atom hold 64 values of K, and chunks 4 to 7 those of V.
  // Or spread, for widen() to turn into 16-bit rows: each chunk lands in the first of the two that it will fill.
  template <bool kSpread>
  PYOPS_DEVICE void load_fp8(const AttentionParams& p, const Tile& tile, uint32_t stage) const {
    const Copy k_rows = rows_of(p.cache.k, p, tile), v_rows = rows_of(p.cache.v, p, tile);
#pragma unroll
    for (int round = 0; round < Copy::kRounds; ++round) {
      const char *k = k_rows.source(round), *v = v_rows.source(round);
      const char* from = (Copy::chunk() < 4 ? k : v) + Copy::chunk() % 4 * 16;
      const uint32_t to = kSpread ? spread_address(stage, round) : Copy::address(stage, round, Copy::chunk());
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) cp_async_l2_256b(to + atom * kAtomBytes, from + atom * 64);
    }
  }

  // A thread widens only what it copied itself, so it needs its own copies to have landed and no barrier.
  template <typename T>
  static PYOPS_DEVICE void widen(uint32_t stage) {
    const auto widen_eight = [](uint32_t a, uint32_t b) {
      return uint4{widen_fp8<T>(a), widen_fp8<T>(a >> 16), widen_fp8<T>(b), widen_fp8<T>(b >> 16)};
    };
#pragma unroll 1
    for (int i = 0; i < Copy::kRounds * kAtoms; ++i) {
      const uint32_t address = spread_address(stage, i / kAtoms) + i % kAtoms * kAtomBytes;
      const uint4 narrow = ld_shared_v4(address);
      st_shared_v4(address, widen_eight(narrow.x, narrow.y));
      st_shared_v4(skip_chunks(address, 1), widen_eight(narrow.z, narrow.w));
    }
  }

 private:
  PYOPS_DEVICE Copy rows_of(const HeadTensor& k_or_v, const AttentionParams& p, const Tile& tile) const {
    const uint32_t last_page = p.cache.num_pages - 1;
    return Copy([&](int i) { return k_or_v.at(min(pages_[i], last_page), slots_[i], tile.kv_head); });
  }

  static PYOPS_DEVICE uint32_t spread_address(uint32_t stage, int round) {
    return Copy::address(stage + Copy::chunk() / 4 * kTileBytes, round, Copy::chunk() % 4 * 2);
  }

  uint32_t pages_[Copy::kFinds];
  uint32_t slots_[Copy::kFinds];
};

}  // namespace pyops
