#include "attention/kernels.cuh"

namespace pyops {

Status launch_attention(const AttentionParams& p, Stream stream) {
  if (p.num_tokens == 0) return cudaSuccess;
  const AttentionConfig config = choose_attention(p, describe_gpu(stream.device));
  const auto print = [&](const auto&... choice) {
    print_config("attention of ", p.num_tokens, " tokens in ", p.batch, " sequences, head dim ", p.cache.head_dim, ": ",
                 choice...);
  };

  if (const DecodeConfig& decode = config.decode; decode.max_q_len > 0) {
    print(decode.tiling.blocks_per_sm ? "split-KV " : "", "decode of up to ", decode.max_q_len, " queries on ",
          decode.max_keys, " keys, ", decode.num_head_tiles, " x ", decode.blocks_per_tile, " blocks of ",
          decode.tiling.rows, " rows, ", decode.tiling.stages, " stages of ", decode.tiling.step_keys, " keys");
    PYOPS_TRY(launch_decode(p, decode, stream));
  }
  const PrefillConfig& prefill = config.prefill;
  if (prefill.num_blocks == 0) return cudaSuccess;
  print(prefill.saved_per_head ? "split-KV " : "", prefill.is_hopper ? "Hopper" : "portable", " prefill, ",
        prefill.num_blocks, " blocks of ", prefill.rows, " rows, steps of ", prefill.steps.keys, " keys");
  if constexpr (kHasHopperKernels) {
    if (prefill.is_hopper) return launch_prefill_hopper(p, config, stream);
  }
  return launch_prefill(p, config, stream);
}

}  // namespace pyops
