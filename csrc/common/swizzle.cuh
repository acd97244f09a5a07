// The 128-byte swizzle, which spares ldmatrix any bank conflict and is the one that GmmaDesc describes.
#pragma once

#include <cstdint>

namespace pyops {

constexpr int kAtomRowBytes = 128;  // A swizzle atom is rows of this size, and starts on 1024 bytes.

// Where a row's 16-byte chunk lies in that row. Only the low three bits of each count.
constexpr uint32_t swizzle(uint32_t row, uint32_t chunk) { return ((chunk ^ row) & 7) * 16; }

}  // namespace pyops
