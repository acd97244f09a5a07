// The checks of the attention ops that have a backward pass, which makes them too.
#pragma once

#include "attention/attention.h"
#include "bindings/call.h"

namespace pyops {

AttentionParams sink_attention(Call& call, const Argument& q, const Argument& k, const Argument& v,
                               const OptionalArgument& sinks, const OptionalArgument& kv_starts,
                               const OptionalArgument& kv_ends, std::optional<int64_t> window,
                               std::optional<double> scale, bool causal, bool batch_invariant, bool return_lse);

AttentionParams packed_sink_attention(Call& call, const Argument& q, const Argument& k, const Argument& v,
                                      const Argument& offsets, const OptionalArgument& sinks,
                                      std::optional<int64_t> max_len, std::optional<int64_t> window,
                                      std::optional<double> scale, bool return_lse);

}  // namespace pyops
