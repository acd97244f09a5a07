// Which keys a sequence's rows see (tile.cuh has the rows), and the other way about.
#pragma once

#include "attention/tile.cuh"

namespace pyops {

using Range = KeyRange;  // of rows, too

struct Band : Sequence {
  using Sequence::Sequence;

  PYOPS_DEVICE Range rows(const AttentionParams& p) const { return {0, q_len * p.group_size.value}; }

  PYOPS_DEVICE Range keys_seen_by(const AttentionParams& p, Range rows) const {
    if (rows.is_empty()) return {};
    if (!p.causal) return {kv_begin, kv_end};
    const auto last_key = [&](int row) { return kv_end - q_len + p.group_size.quotient(row); };
    return {max(kv_begin, Mask{p.window}.first_key(last_key(rows.begin))), last_key(rows.end - 1) + 1};
  }

  // The keys must be the sequence's.
  PYOPS_DEVICE Range rows_that_see(const AttentionParams& p, Range keys) const {
    if (keys.is_empty()) return {};
    if (!p.causal) return rows(p);
    const auto first_row = [&](int token) { return clamp(token, 0, q_len) * p.group_size.value; };
    return {first_row(keys.begin - kv_end + q_len), first_row(keys.end - 1 - kv_end + q_len + p.window)};
  }
};

}  // namespace pyops
