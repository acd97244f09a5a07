// The checks of RMSNorm, for the ops that begin with one.
#pragma once

#include "bindings/argument.h"
#include "norm/rms_norm.h"

namespace pyops {

NormParams describe_norm(const Argument& x, const std::optional<Argument>& residual, const Argument& weight, double eps,
                         bool round_first, const Argument& out);

}  // namespace pyops
