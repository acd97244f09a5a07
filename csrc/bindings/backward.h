#pragma once

#include <stdexcept>

#include "common/config.h"

namespace pyops {

// A wrong gradient shows no error, so kernels that have not passed their tests on a GPU run only on request.
inline void expect_backward_kernels() {
  if (is_switched_on("PYOPS_BACKWARD_KERNELS")) return;
  throw std::runtime_error(
      "pyops' kernels for the backward pass of attention and the MXFP4 experts are untested on a GPU: "
      "train on the CPU, or set PYOPS_BACKWARD_KERNELS=1 to try them");
}

}  // namespace pyops
