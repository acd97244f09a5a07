// The 128-byte swizzle, which spares ldmatrix any bank conflict and is the one that GmmaDesc describes. Shared tiles
// are cut into swizzle atoms: 128 bytes of every row, one atom after the other.
#pragma once

#include "ptx/sm80.cuh"

namespace pyops {

constexpr int kAtomRowBytes = 128;               // A swizzle atom is rows of this size, and starts on 1024 bytes.
constexpr int kGroupBytes = 16 * kAtomRowBytes;  // 16 rows of an atom

// Where a row's 16-byte chunk lies in that row. Only the low three bits of each count.
constexpr uint32_t swizzle(uint32_t row, uint32_t chunk) { return ((chunk ^ row) & 7) * 16; }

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

}  // namespace pyops
