// The checks of RMSNorm, for the ops that begin with one.
#pragma once

#include "bindings/argument.h"
#include "norm/rms_norm.h"

namespace pyops {

// Without `out`, the caller must say where the result goes.
NormParams describe_norm(const Argument& x, const OptionalArgument& residual, const Argument& weight, double eps,
                         bool round_first, const OptionalArgument& out);

}  // namespace pyops
