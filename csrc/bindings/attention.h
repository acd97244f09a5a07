// The checks of the attention ops that have a backward pass, which makes them too.
#pragma once

#include "attention/attention.h"
#include "bindings/call.h"

namespace pyops {

AttentionParams sink_attention(Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                               const OptionalTensor& sinks, const OptionalTensor& kv_starts,
                               const OptionalTensor& kv_ends, std::optional<int64_t> window,
                               std::optional<double> scale, bool causal, bool batch_invariant, bool return_lse);

AttentionParams packed_sink_attention(Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                                      const Tensor& offsets, const OptionalTensor& sinks,
                                      std::optional<int64_t> max_len, std::optional<int64_t> window,
                                      std::optional<double> scale, bool return_lse);

}  // namespace pyops
