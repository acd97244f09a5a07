"""Speculation, cascade attention, encoders and cross-attention in the real engine, against transformers."""

import pytest
import torch
import transformers
import vllm

from tests.engines import embedding_error, write_bert
from tests.gpt_oss.checkpoints import VOCAB_SIZE, random_ids, write_checkpoint

from .support import HAS_GPU, NUM_NEW, ROUNDS, error, run_engine
from .test_engine import BF16_ERROR

# On a GPU: CUDA graphs, but no time spent in the compiler.
QUICK = (
    {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}} if HAS_GPU else {"enforce_eager": True}
)


def test_ngram_speculation(tmp_path):
    packed, dense = write_checkpoint(tmp_path / "packed"), write_checkpoint(tmp_path / "dense", "dense")
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    result = run_engine(
        tmp_path, packed, quantization="pyops", speculative_config=drafts, disable_log_stats=False, **QUICK
    )
    assert error(result, dense) < BF16_ERROR
    drafted, accepted = (result["metrics"][f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert drafted > accepted > 0  # Rejected tokens leave keys in the cache, which later steps must not see.


@pytest.mark.skipif(not vllm.__version__.startswith("0.26."), reason="later model runners never ask for it")
def test_cascade_attention(tmp_path):
    def raise_sinks(weights):  # Beside so many keys, whose values average out, counting them twice would go unseen.
        weights["model.layers.1.self_attn.sinks"] += 8
        weights["model.layers.1.self_attn.v_proj.bias"] *= 8

    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}  # With fewer KV heads, this batch would not cascade.
    packed, dense = (write_checkpoint(tmp_path / kind, kind, edit=raise_sinks, **heads) for kind in ("mxfp4", "dense"))
    prefix = random_ids(1984)
    rounds = [[prefix], [prefix + random_ids(1 + seed, seed) for seed in range(36)]]
    sizes = {"max_num_seqs": 36, "max_num_batched_tokens": 256}
    result = run_engine(
        tmp_path, packed, rounds=rounds, quantization="pyops", disable_cascade_attn=False, **sizes, **QUICK
    )
    assert "merge_attention" in result["trace"]
    assert error({"replies": result["replies"][1::7]}, dense) < BF16_ERROR  # The reference takes seconds for each.


def test_an_encoder(tmp_path):
    bert, prompts = write_bert(tmp_path / "bert"), ROUNDS[0]
    options = {"runner": "pooling", "max_model_len": 512, "max_num_batched_tokens": 512, "skip_tokenizer_init": False}
    result = run_engine(tmp_path, bert, rounds=[prompts], attention_backend="CUSTOM", enforce_eager=True, **options)
    assert result["attention"] == ["PyopsImpl"]
    assert embedding_error(prompts, result["replies"], bert) < BF16_ERROR


def test_cross_attention(tmp_path):
    torch.manual_seed(0)
    half = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(
        vocab_size=VOCAB_SIZE, d_model=128, max_source_positions=50, init_std=0.1, **sizes, **ids
    )
    model, folder = transformers.WhisperForConditionalGeneration(config).bfloat16().eval(), tmp_path / "whisper"
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    model.save_pretrained(folder)
    transformers.WhisperProcessor(features, transformers.WhisperTokenizer()).save_pretrained(folder)

    sounds = [torch.randn(16000).mul_(loudness).numpy() for loudness in (0.01, 1)]
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
            "decoder_prompt": {"prompt_token_ids": random_ids(length)},
        }
        for sound, length in zip(sounds, (60, 5), strict=True)
    ]
    options = {"max_model_len": 448, "max_num_batched_tokens": 448, "skip_tokenizer_init": False, "enforce_eager": True}
    backends = {"attention_backend": "CUSTOM", "mm_encoder_attn_backend": "TORCH_SDPA"}
    result = run_engine(tmp_path, folder, rounds=[prompts], **backends, **options)
    assert result["attention"] == ["CrossAttentionImpl", "PyopsImpl"]
    for sound, reply in zip(sounds, result["replies"], strict=True):
        heard = features(sound, sampling_rate=16000, return_tensors="pt").input_features
        logits = model.float()(heard, decoder_input_ids=torch.tensor([reply["tokens"][:-1]])).logits[0, -NUM_NEW:]
        assert (reply["logprobs"] - logits.log_softmax(-1)).abs().mean(-1).max() < BF16_ERROR
