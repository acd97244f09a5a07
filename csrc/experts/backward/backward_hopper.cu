#include "common/sweep_hopper.cuh"
#include "experts/backward/sweeps.cuh"

namespace pyops {

Status launch_experts_sweeps_hopper(const ExpertsBackwardParams& b, Stream stream) {
  return launch_experts_sweeps<WgmmaProducts>(b, stream);
}

}  // namespace pyops
