#pragma once

#include <bit>
#include <cstdint>

namespace pyops {

// A positive divisor known at launch, prepared so that a kernel divides by it with a product and a shift.
// Exact for dividends below 2^31.
struct FastDivmod {
  int value;
  uint32_t multiplier;
  int shift;

  FastDivmod() = default;
  explicit FastDivmod(int divisor) : value(divisor), shift(31 + std::bit_width(static_cast<uint32_t>(divisor - 1))) {
    multiplier = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }

  constexpr int quotient(int dividend) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * multiplier >> shift);
  }
  constexpr int remainder(int dividend) const { return dividend - quotient(dividend) * value; }
};

}  // namespace pyops
