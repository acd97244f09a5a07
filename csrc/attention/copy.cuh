// Moves rows of heads between global and shared memory.
//
// A shared tile of kRows rows is cut into panels 128 bytes wide, one after the other. Within a panel, 16-byte chunk c
// of row r lies at chunk c ^ (r % 8). That spares ldmatrix any bank conflict, and is wgmma's 128-byte swizzle too.
#pragma once

#include "attention/tile.cuh"

namespace pyops {

constexpr int kPanelRowBytes = 128;

PYOPS_DEVICE uint32_t chunk_address(uint32_t panel, int row, int chunk) {
  return panel + row * kPanelRowBytes + ((chunk ^ (row % 8)) << 4);
}

// The address `chunks` further along the row, given one in its first `chunks` (a power of two, or sums of such).
PYOPS_DEVICE uint32_t skip_chunks(uint32_t address, int chunks) { return address ^ (chunks << 4); }

// Deals the kRows rows of a tile to kThreads threads. Eight lanes move a row, a whole cache line to an instruction, and
// then the row kThreads / 8 further on. Finding a row takes more work than moving it, so each of the eight finds a
// different one, and they share the addresses by shuffle.
template <int kRows, int kThreads>
struct RowDeal {
  static constexpr int kStride = kThreads / 8;
  static constexpr int kRounds = kRows / kStride;
  static constexpr int kFinds = ceil_div(kRounds, 8);  // rows that a lane finds
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static_assert(kRows % kStride == 0);

  static PYOPS_DEVICE int chunk() { return threadIdx.x % 8; }
  static PYOPS_DEVICE int row(int round) { return threadIdx.x % kThreads / 8 + round * kStride; }
  static PYOPS_DEVICE int row_to_find(int find) { return row(min(find * 8 + chunk(), kRounds - 1)); }

  static PYOPS_DEVICE char* share(char* const (&found)[kFinds], int round) {
    return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(found[round / 8]), round % 8, 8));
  }

  static PYOPS_DEVICE uint32_t address(uint32_t panel, int round, int chunk) {
    return skip_chunks(chunk_address(panel, row(0), chunk), round * kStride % 8) + round * kStride * kPanelRowBytes;
  }

  template <int kPanels>
  static PYOPS_DEVICE void load(uint32_t tile, char* const (&found)[kFinds]) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char* source = share(found, round) + chunk() * 16;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        cp_async(address(tile, round, chunk()) + panel * kPanelBytes, source + panel * kPanelRowBytes);
      }
    }
  }
};

// Starts copying the queries of kRows rows of a tile, from `first_row` on.
template <int kHeadDim, int kRows, int kThreads>
PYOPS_DEVICE void load_queries(const AttentionParams& p, const Tile& tile, int first_row, uint32_t destination) {
  using Deal = RowDeal<kRows, kThreads>;
  char* rows[Deal::kFinds];
#pragma unroll
  for (int i = 0; i < Deal::kFinds; ++i) rows[i] = tile.address(p.q, tile.query(p, first_row + Deal::row_to_find(i)));
  Deal::template load<kHeadDim / 64>(destination, rows);
}

PYOPS_DEVICE const char* table_entry(const AttentionParams& p, const Tile& tile, int key) {
  return p.page_table.at(p.cache.page_size.quotient(key)) +
         static_cast<uint32_t>(tile.sequence) * p.page_table_row_bytes;
}

// Copies kKeys keys and their values, in two steps so that the page table's latency can hide between them.
// Keys outside the tile's range repeat the nearest one inside: they are masked, and are never stale memory.
template <int kHeadDim, int kKeys, int kThreads>
class KeyLoader {
  using Deal = RowDeal<kKeys, kThreads>;
  static constexpr int kPanels = kHeadDim / 64;

 public:
  static constexpr int kPanelBytes = Deal::kPanelBytes;
  static constexpr int kTileBytes = kPanels * kPanelBytes;  // of K or of V in 16 bits

  // The tile must have a key.
  PYOPS_DEVICE void look_up(const AttentionParams& p, const Tile& tile, int first_key) {
#pragma unroll
    for (int i = 0; i < Deal::kFinds; ++i) {
      const int key = clamp(first_key + Deal::row_to_find(i), tile.key_begin, tile.key_end - 1);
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
    char* rows[Deal::kFinds];
    find(p, tile, p.cache.k, rows);
    Deal::template load<kPanels>(destination, rows);
  }

  PYOPS_DEVICE void load_values(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    char* rows[Deal::kFinds];
    find(p, tile, p.cache.v, rows);
    Deal::template load<kPanels>(destination + kTileBytes, rows);
  }

  // FP8 rows, as one tile: chunks 0 to 3 of a panel hold 64 values of K, and chunks 4 to 7 those of V.
  PYOPS_DEVICE void load_fp8(const AttentionParams& p, const Tile& tile, uint32_t destination) const {
    copy_fp8(p, tile, [&](int round) { return Deal::address(destination, round, Deal::chunk()); });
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
    for (int i = 0; i < Deal::kRounds * kPanels; ++i) {
      const uint32_t address = spread_address(destination, i / kPanels) + i % kPanels * kPanelBytes;
      const uint4 narrow = ld_shared_v4(address);
      st_shared_v4(address, widen_eight(narrow.x, narrow.y));
      st_shared_v4(skip_chunks(address, 1), widen_eight(narrow.z, narrow.w));
    }
  }

 private:
  PYOPS_DEVICE void find(const AttentionParams& p, const Tile& tile, const HeadTensor& k_or_v,
                         char* (&rows)[Deal::kFinds]) const {
#pragma unroll
    for (int i = 0; i < Deal::kFinds; ++i) {
      rows[i] = k_or_v.at(min(pages_[i], static_cast<uint32_t>(p.cache.num_pages - 1)), slots_[i], tile.kv_head);
    }
  }

  static PYOPS_DEVICE uint32_t spread_address(uint32_t destination, int round) {
    return Deal::address(destination + Deal::chunk() / 4 * kTileBytes, round, Deal::chunk() % 4 * 2);
  }

  template <typename Address>
  PYOPS_DEVICE void copy_fp8(const AttentionParams& p, const Tile& tile, Address address) const {
    char *k_rows[Deal::kFinds], *v_rows[Deal::kFinds];
    find(p, tile, p.cache.k, k_rows);
    find(p, tile, p.cache.v, v_rows);
#pragma unroll
    for (int round = 0; round < Deal::kRounds; ++round) {
      const char *k = Deal::share(k_rows, round), *v = Deal::share(v_rows, round);
      const char* source = (Deal::chunk() < 4 ? k : v) + Deal::chunk() % 4 * 16;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        cp_async_l2_256b(address(round) + panel * kPanelBytes, source + panel * 64);
    }
  }

  uint32_t pages_[Deal::kFinds];
  uint32_t slots_[Deal::kFinds];
};

}  // namespace pyops
