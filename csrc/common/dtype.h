#pragma once

namespace pyops {

// The floating-point types that kernels read and write.
enum class Dtype { kBf16, kFp16, kFp32 };

constexpr int size_in_bytes(Dtype dtype) { return dtype == Dtype::kFp32 ? 4 : 2; }

}  // namespace pyops
