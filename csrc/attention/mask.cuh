// The attention mask. A row sees the `window` keys that end at its last key:
//
//   last_key - window < key <= last_key
#pragma once

#include "common/numeric.cuh"

namespace pyops {

struct KeyRange {
  int begin;
  int end;
};

struct Mask {
  int window;

  // Attention is causal, so a query sees up to the key that it sits on, `position`. The keys from `key_end` on only pad
  // a step, and this hides them whatever the rule allows.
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

}  // namespace pyops
