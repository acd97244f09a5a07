// The checks that attention and the cache write share.
#pragma once

#include "attention/rope_append_kv.h"
#include "bindings/argument.h"

namespace pyops {

// A tensor of three dimensions is a single run of tokens.
HeadTensor head_tensor(const Argument& tensor);

// Refuses a count above kMaxLength.
int bounded(int64_t count, const char* what);

// Checks q's dtype and head dim, and 16-bit or FP8 keys and values against it. The ranks of q and k are already
// checked.
KvCache describe_keys(const Argument& q, const Argument& k, const Argument& v, bool may_be_fp8);

// Python passes a scale as one or the other, by its type.
struct ScaleArgument {
  const OptionalArgument& tensor;
  std::optional<double> number;
};

void describe_scales(KvCache& cache, const Argument& q, ScaleArgument k_scale, ScaleArgument v_scale);

// Both of those, for a paged cache.
KvCache describe_cache(const Argument& q, const Argument& k, const Argument& v, ScaleArgument k_scale,
                       ScaleArgument v_scale);

// The cache and the slots that an op writes. `q` is `[tokens, heads, dim]`, and may be k where there is no q.
RopeParams describe_append(const Argument& q, int64_t num_q_heads, const Argument& k_cache, const Argument& v_cache,
                           const Argument& slots, ScaleArgument k_scale, ScaleArgument v_scale);

void describe_rotation(RopeParams& params, const Argument& q, const Argument& positions, const Argument& cos_sin);

}  // namespace pyops
