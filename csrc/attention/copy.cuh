// Moves rows of heads between global and shared memory.
#pragma once

#include "attention/tile.cuh"
#include "common/swizzle.cuh"

namespace pyops {

// Of the product of p and V. e4m3 widens to fp16 in one instruction; K must take the type of Q.
template <typename T, bool kFp8>
using ValueType = std::conditional_t<kFp8, __half, T>;

// A copy of kRows rows by kThreads threads. kLanes lanes move a row, with eight a whole cache line to an instruction,
// and then the row kThreads / kLanes further on. Finding a row takes more work than moving it, so each of those lanes
// finds a different one, and they share the addresses by shuffle.
template <int kRows, int kThreads, int kLanes = 8>
struct RowCopy {
  static constexpr int kStride = kThreads / kLanes;
  static constexpr int kRounds = ceil_div(kRows, kStride);
  static constexpr int kFinds = ceil_div(kRounds, kLanes);  // rows that a lane finds
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;

  const char* found[kFinds];

  // `find(i)` gives the global address of row_to_find(i).
  template <typename Find>
  PYOPS_DEVICE explicit RowCopy(Find find) {
#pragma unroll
    for (int i = 0; i < kFinds; ++i) found[i] = find(i);
  }

  static PYOPS_DEVICE int chunk() { return threadIdx.x % kLanes; }
  static PYOPS_DEVICE int row(int round) { return threadIdx.x % kThreads / kLanes + round * kStride; }
  static PYOPS_DEVICE bool has_row(int round) { return (round + 1) * kStride <= kRows || row(round) < kRows; }
  static PYOPS_DEVICE int row_to_find(int i) { return row(min(i * kLanes + chunk(), kRounds - 1)); }

  PYOPS_DEVICE const char* source(int round) const {
    return reinterpret_cast<char*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(found[round / kLanes]), round % kLanes, kLanes));
  }

  static PYOPS_DEVICE uint32_t address(uint32_t atom, int round, int chunk) {
    return skip_chunks(chunk_address(atom, row(0), chunk), round * kStride) + round * kStride * kAtomRowBytes;
  }

  // It stops at the first multiple of 64 rows that covers `num_rows`.
  template <int kAtoms>
  PYOPS_DEVICE void load(uint32_t tile, int num_rows = kRows) const {
    static_assert(kRows % kStride == 0 && kLanes == 8);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0 && round * kStride % 64 == 0 && round * kStride >= num_rows) break;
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
  copy.template load<kHeadDim / 64>(destination, tile.num_rows - first_row);
}

PYOPS_DEVICE const char* table_entry(const AttentionParams& p, uint32_t sequence, int key) {
  return p.page_table.at(p.cache.page_size.quotient(key)) + sequence * p.page_table_row_bytes;
}

// Copies kKeys keys and their values into a stage, in two steps so that the page table's latency can hide between them.
// Keys outside the tile's range are padding, which Mask hides. They repeat the nearest one inside, since stale memory
// could hold NaN, and p = 0 would not cancel that.
// With kWidens, the cache is FP8 and the stage must come to hold 16 bits.
template <int kHeadDim, int kKeys, int kThreads, bool kWidens = false>
class KvLoader {
  using Copy = RowCopy<kKeys, kThreads, kWidens ? 4 : 8>;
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

  // A tile of K, then one of V.
  PYOPS_DEVICE void load_k(const AttentionParams& p, const Tile& tile, uint32_t stage) const {
    load(rows_of(p.cache.k, p, tile), stage);
  }
  PYOPS_DEVICE void load_v(const AttentionParams& p, const Tile& tile, uint32_t stage) const {
    load(rows_of(p.cache.v, p, tile), stage + kTileBytes);
  }

  // A thread widens only what it copied itself, so it needs its own copies to have landed and no barrier.
  template <typename T>
  static PYOPS_DEVICE void widen(uint32_t stage) {
    const auto widen_chunk = []<typename To>(To, uint32_t address, uint4 narrow) {
      const auto eight = [](uint32_t a, uint32_t b) {
        return uint4{widen_fp8<To>(a), widen_fp8<To>(high_half(a)), widen_fp8<To>(b), widen_fp8<To>(high_half(b))};
      };
      st_shared_v4(address, eight(narrow.x, narrow.y));
      st_shared_v4(skip_chunks(address, 1), eight(narrow.z, narrow.w));
    };
#pragma unroll
    for (int i = 0; i < Copy::kRounds * kAtoms; ++i) {
      if (!Copy::has_row(i / kAtoms)) break;
      const uint32_t address = narrow_address(stage, i / kAtoms, i % kAtoms);
      const uint4 v = ld_shared_v4(address + kTileBytes), k = ld_shared_v4(address);
      widen_chunk(ValueType<T, true>{}, address + kTileBytes, v), widen_chunk(T{}, address, k);
    }
  }

  // FP8 rows that stay so, as one tile: chunks 0 to 3 of an atom hold 64 values of K, and chunks 4 to 7 those of V.
  PYOPS_DEVICE void load_fp8(const AttentionParams& p, const Tile& tile, uint32_t stage) const {
    const Copy k_rows = rows_of(p.cache.k, p, tile), v_rows = rows_of(p.cache.v, p, tile);
#pragma unroll
    for (int round = 0; round < Copy::kRounds; ++round) {
      const char *k = k_rows.source(round), *v = v_rows.source(round);
      const char* from = (Copy::chunk() < 4 ? k : v) + Copy::chunk() % 4 * 16;
      const uint32_t to = Copy::address(stage, round, Copy::chunk());
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) cp_async_l2_256b(to + atom * kAtomBytes, from + atom * 64);
    }
  }

 private:
  PYOPS_DEVICE Copy rows_of(const HeadTensor& k_or_v, const AttentionParams& p, const Tile& tile) const {
    const uint32_t last_page = p.cache.num_pages - 1;
    return Copy([&](int i) { return k_or_v.at(min(pages_[i], last_page), slots_[i], tile.kv_head); });
  }

  static PYOPS_DEVICE void load(const Copy& rows, uint32_t tile) {
    if constexpr (kWidens) {
#pragma unroll
      for (int round = 0; round < Copy::kRounds; ++round) {
        const char* from = rows.source(round) + Copy::chunk() * 16;
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom) {
          if (Copy::has_row(round)) cp_async_l2_256b(narrow_address(tile, round, atom), from + atom * 64);
        }
      }
    } else {
      rows.template load<kAtoms>(tile);
    }
  }

  // A chunk of FP8 lands in the first of the two that it will fill.
  static PYOPS_DEVICE uint32_t narrow_address(uint32_t tile, int round, int atom) {
    return Copy::address(tile, round, Copy::chunk() * 2) + atom * kAtomBytes;
  }

  uint32_t pages_[Copy::kFinds];
  uint32_t slots_[Copy::kFinds];
};

}  // namespace pyops
