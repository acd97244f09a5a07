#include "attention/backward/sweeps.cuh"
#include "common/sweep_hopper.cuh"

namespace pyops {

Status launch_attention_sweeps_hopper(const AttentionBackwardParams& b, Stream stream) {
  return launch_attention_sweeps<WgmmaProducts>(b, stream);
}

}  // namespace pyops
