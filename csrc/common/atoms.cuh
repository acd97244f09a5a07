// Addresses in shared tiles, which are cut into swizzle atoms: 128 bytes of every row, one atom after the other.
#pragma once

#include "common/swizzle.cuh"
#include "ptx/sm80.cuh"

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

}  // namespace pyops
