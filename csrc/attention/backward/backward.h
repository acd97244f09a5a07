#pragma once

#include "attention/attention.h"

namespace pyops {

// What the sweep of the queries leaves for that of the keys.
struct alignas(8) RowStats {
  float lse;  // in base 2
  float delta;
};

struct AttentionBackwardParams {
  AttentionParams forward;  // dense or packed, with the out and the lse that it gave
  // These are contiguous.
  HeadTensor grad_out;
  const float* grad_lse;
  HeadTensor grad_q;
  HeadTensor grad_k;
  HeadTensor grad_v;
  float* grad_sinks;  // if there are sinks
  RowStats* stats;    // the launcher's scratch: [q_heads, num_tokens]
};

Status launch_attention_backward(AttentionBackwardParams params, Stream stream);

}  // namespace pyops
