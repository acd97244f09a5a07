// The attention mask. A row sees the `window` keys that end at its last key:
//
//   last_key - window < key <= last_key
//
// That is the key that its query sits on or, without causality, its sequence's last. In a tree, the rule holds for the
// older keys, and a row's marks say which of the new ones it sees.
#pragma once

#include "common/numeric.cuh"

namespace pyops {

PYOPS_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

struct KeyRange {
  int begin;
  int end;

  PYOPS_DEVICE bool is_empty() const { return begin >= end; }
  PYOPS_DEVICE bool holds(int first_key, int count = 1) const { return first_key >= begin && first_key + count <= end; }
  PYOPS_DEVICE KeyRange operator&(KeyRange other) const { return {max(begin, other.begin), min(end, other.end)}; }
};

struct Mask {
  int window;

  // The keys from `key_end` on only pad a step, and this hides them whatever the query's position allows.
  static PYOPS_DEVICE int last_key(int position, int key_end) { return min(position, key_end - 1); }

  PYOPS_DEVICE int first_key(int last_key) const { return last_key - window + 1; }

  // The keys that a whole run of rows sees, given the last keys of its top and bottom rows.
  PYOPS_DEVICE KeyRange seen_by_all(int top, int bottom) const { return {first_key(bottom), top + 1}; }

  // Of a step's kGroups groups of 16 keys, calls `hide(group, is_hidden)` for those that reach out of `unmasked`, which
  // counts from the step's first key. The others cost no instruction. `is_hidden(key, last_key)` takes any origin.
  template <int kGroups, typename Hide>
  PYOPS_DEVICE void apply(KeyRange unmasked, Hide hide) const {
#pragma unroll
    for (int group = kGroups - 1; group >= 0 && group * 16 + 16 > unmasked.end; --group)
      hide(group, [](int key, int last_key) { return key > last_key; });
#pragma unroll
    for (int group = 0; group < kGroups && group * 16 < unmasked.begin; ++group)
      hide(group, [&](int key, int last_key) { return key < first_key(max(last_key, -1)); });
  }
};

// A row of a tree.
struct alignas(16) TreeNode {
  uint64_t marks;  // of the new keys that it sees, within its window
  int first_new_key;
  int first_key;

  // Bit i says whether it sees key + i, for i below 16.
  PYOPS_DEVICE uint32_t seen_from(int key) const {
    const auto before = [&](int end) { return (1u << clamp(end - key, 0, 16)) - 1; };
    const int node = key - first_new_key;
    const uint32_t marked = static_cast<uint32_t>(marks >> clamp(node, 0, 63)) << clamp(-node, 0, 16);
    return (marked & before(first_new_key + 64)) | (before(first_new_key) & ~before(first_key));
  }
};

}  // namespace pyops
