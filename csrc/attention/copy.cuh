// Moves rows of heads between global and shared memory.
//
// A shared tile of kRows rows is cut into atoms 128 bytes wide, one after the other. Within an atom, 16-byte chunk c
// of row r lies at chunk c ^ (r % 8). That spares ldmatrix any bank conflict, and is wgmma's 128-byte swizzle too.
#pragma once

#include "attention/tile.cuh"
#include "common/swizzle.cuh"

namespace pyops {

PYOPS_DEVICE uint32_t chunk_address(uint32_t atom, int row, int chunk) {
  return atom + row * kAtomRowBytes + ((chunk ^ (row % 8)) << 4);
}

// The address `chunks` further along the row, given one in its first `chunks` (a power of two, or sums of such).
PYOPS_DEVICE uint32_t skip_chunks(uint32_t address, int chunks) { return address ^ (chunks << 4); }

// Deals the kRows rows of a tile to kThreads threads. Eight lanes move a row, a whole cache line to an instruction, and
// then the row kThreads / 8 further on. Finding a row takes more work than moving it, so each of the eight finds a
// different one, and they share the addresses by shuffle.
template <int kRows, int kThreads>
struct RowCopy {
  static constexpr int kStride = kThreads / 8;
  static constexpr int kRounds = kRows / kStride;
  static constexpr int kFinds = ceil_div(kRounds, 8);  // rows that a lane finds
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;
  static_assert(kRows % kStride == 0);

  static PYOPS_DEVICE int chunk() { return threadIdx.x % 8; }
  static PYOPS_DEVICE int row(int round) { return threadIdx.x % kThreads / 8 + round * kStride; }
  static PYOPS_DEVICE int row_to_find(int find) { return row(min(find * 8 + chunk(), kRounds - 1)); }

  static PYOPS_DEVICE char* share(char* const (&found)[kFinds], int round) {
    return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(found[round / 8]), round % 8, 8));
  }

  static PYOPS_DEVICE uint32_t address(uint32_t atom, int round, int chunk) {
    return skip_chunks(chunk_address(atom, row(0), chunk), round * kStride % 8) + round * kStride * kAtomRowBytes;
  }

  template <int kAtoms>
  static PYOPS_DEVICE void load(uint32_t tile, char* const (&found)[kFinds]) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* source = share(found, round) + chunk() * 16;
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        cp_async(address(tile, round, chunk()) + atom * kAtomBytes, source + atom * kAtomRowBytes);
      }
    }
  }
};

// Starts copying the queries of kRows rows of a tile, from `first_row` on.
template <int kHeadDim, int kRows, int kThreads>
PYOPS_DEVICE void load_queries(const AttentionParams& p, const Tile& tile, int first_row, uint32_t destination) {
  using Copy = RowCopy<kRows, kThreads>;
  char* rows[Copy::kFinds];
#pragma unroll
  for (int i = 0; i < Copy::kFinds; ++i) rows[i] = tile.address(p.q, tile.query(p, first_row + Copy::row_to_find(i)));
  Copy::template load<kHeadDim / 64>(destination, rows);
}

PYOPS_DEVICE const char* table_entry(const AttentionParams& p, const Tile& tile, int key) {
  return p.page_table.at(p.cache.page_size.quotient(key)) +
         static_cast<uint32_t>(tile.sequence) * p.page_table_row_bytes;
}

// Copies kKeys keys and their values, in two steps so that the page table's latency can hide between them.
// Keys outside the tile's range repeat the nearest one inside: they are masked, and are never stale memory.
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
      const int key = clamp(first_key + Copy::row_to_find(i), tile.key_begin, tile.key_end - 1);
      pages_[i] = p.page_table ? load_int(table_entry(p, tile, key)) : tile.sequence;
      slots_[i] = p.page_table ? p.cache.page_size.remainder(key) : key;
    }
  }

  // 16-bit rows: a tile of K, then one of V.
  PYOPS_DEVICE void load(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    load_keys(p, tile, destination);
    load_values(p, tile, destination);
  }

  PYOPS_DEVICE void load_keys(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    char* rows[Copy::kFinds];
    find(p, tile, p.cache.k, rows);
    Copy::template load<kAtoms>(destination, rows);
  }

  PYOPS_DEVICE void load_values(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    char* rows[Copy::kFinds];
    find(p, tile, p.cache.v, rows);
    Copy::template load<kAtoms>(destination + kTileBytes, rows);
  }

  // FP8 rows, as one tile: chunks 0 to 3 of an atom hold 64 values of K, and chunks 4 to 7 those of V.
  PYOPS_DEVICE void load_fp8(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    copy_fp8(p, tile, [&](int round) { return Copy::address(destination, round, Copy::chunk()); });
  }

  // FP8 rows, for widen() to turn into what load() gives. Each chunk lands in the first of the two that it will fill.
  PYOPS_DEVICE void load_fp8_spread(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    copy_fp8(p, tile, [&](int round) { return spread_address(destination, round); });
  }

  // A thread widens only what it copied itself, so it needs its own copies to have landed and no barrier.
  template <typename T>
  static PYOPS_DEVICE void widen(uint32_t destination) {
    const auto widen_eight = [](uint32_t a, uint32_t b) {
      return uint4{widen_fp8<T>(a), widen_fp8<T>(a >> 16), widen_fp8<T>(b), widen_fp8<T>(b >> 16)};
    };
#pragma unroll 1
    for (int i = 0; i < Copy::kRounds * kAtoms; ++i) {
      const uint32_t address = spread_address(destination, i / kAtoms) + i % kAtoms * kAtomBytes;
      const uint4 narrow = ld_shared_v4(address);
      st_shared_v4(address, widen_eight(narrow.x, narrow.y));
      st_shared_v4(skip_chunks(address, 1), widen_eight(narrow.z, narrow.w));
    }
  }

 private:
  PYOPS_DEVICE void find(const AttentionParams& p, const Tile& tile, const HeadTensor& k_or_v,
                         char* (&rows)[Copy::kFinds]) const {
#pragma unroll
    for (int i = 0; i < Copy::kFinds; ++i) {
      rows[i] = k_or_v.at(min(pages_[i], static_cast<uint32_t>(p.cache.num_pages - 1)), slots_[i], tile.kv_head);
    }
  }

  static PYOPS_DEVICE uint32_t spread_address(uint32_t destination, int round) {
    return Copy::address(destination + Copy::chunk() / 4 * kTileBytes, round, Copy::chunk() % 4 * 2);
  }

  template <typename Address>
  PYOPS_DEVICE void copy_fp8(const AttentionParams& p, const Tile& tile, Address address) const {
    char *k_rows[Copy::kFinds], *v_rows[Copy::kFinds];
    find(p, tile, p.cache.k, k_rows);
    find(p, tile, p.cache.v, v_rows);
#pragma unroll
    for (int round = 0; round < Copy::kRounds; ++round) {
      const char *k = Copy::share(k_rows, round), *v = Copy::share(v_rows, round);
      const char* source = (Copy::chunk() < 4 ? k : v) + Copy::chunk() % 4 * 16;
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom)
        cp_async_l2_256b(address(round) + atom * kAtomBytes, source + atom * 64);
    }
  }

  uint32_t pages_[Copy::kFinds];
  uint32_t slots_[Copy::kFinds];
};

}  // namespace pyops
