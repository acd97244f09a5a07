"""Under transformers' continuous batching, each request gets the tokens that it would get alone."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import pyops
from pyops.integrations.transformers import _batching, from_pretrained
from tests.gpt_oss.checkpoints import write_checkpoint
from tests.integrations.tiny_models import GRANITE_MOE, NUM_EXPERTS, WINDOW, padding_mask, random_ids, tiny_model

KEEPS_WINDOWS = Version(transformers.__version__) >= Version("5.16")
needs_windows = pytest.mark.skipif(not KEEPS_WINDOWS, reason="transformers' paged cache misreads windows before 5.16")
FAMILIES = [pytest.param("gpt_oss", marks=needs_windows), GRANITE_MOE, "llama"]

# One token, a reply that crosses the window, and a prompt that takes several batches.
PROMPTS = [random_ids(1, length, seed=length)[0].tolist() for length in (1, WINDOW - 2, 5 * WINDOW)]
NEW_TOKENS = 6


def run_batch(model, **options):
    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=16, **{"use_cuda_graph": False} | options)
    results = model.generate_batch(PROMPTS, generation, continuous_batching_config=batching, progress_bar=False)
    return list(results.values())


@torch.no_grad()
def assert_greedy(reference, results, tolerance):
    """Each token is the reference's likeliest after those before it, or within rounding of that."""
    assert [result.error for result in results] == [None] * len(PROMPTS)
    assert sorted(result.prompt_ids for result in results) == sorted(PROMPTS)
    for result in results:
        reply = result.generated_tokens
        logits = reference(torch.tensor([result.prompt_ids + reply[:-1]])).logits[0, -NEW_TOKENS:]
        assert len(reply) == NEW_TOKENS
        assert (logits.amax(1) - logits[range(NEW_TOKENS), reply]).max() <= tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_replies(family, device):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.15)
    # Every expert is chosen, so that rounding cannot flip a choice.
    model = tiny_model(family, top_k=NUM_EXPERTS).to(dtype)
    reference = copy.deepcopy(model).float()
    with mock.patch.object(_batching, "varlen_sink_attention", wraps=_batching.varlen_sink_attention) as attention:
        assert_greedy(reference, run_batch(pyops.patch_transformers(model.to(device))), tolerance)
    assert attention.called


@needs_windows
@pytest.mark.parametrize(
    ("device", "options"),
    [
        pytest.param("cpu", {}, id="cpu"),
        # Asking to compile pads the batches, as CUDA graphs do. The compiling itself is skipped, to save time.
        pytest.param("cpu", {"varlen_compile_config": CompileConfig(mode="default")}, id="padded"),
        pytest.param("cuda", {"use_cuda_graph": True}, id="cuda_graphs", marks=pytest.mark.cuda),
    ],
)
def test_packed_experts(tmp_path, device, options):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.15)
    folder = write_checkpoint(tmp_path, num_hidden_layers=2, num_local_experts=4, sliding_window=WINDOW)
    with torch.compiler.set_stance("force_eager"):
        results = run_batch(from_pretrained(folder, device=device, dtype=dtype), **options)
    assert_greedy(from_pretrained(folder, dtype=torch.float32), results, tolerance)


@torch.no_grad()
def test_ordinary_calls_afterwards():
    """Older transformers never gives the attention its name back."""
    model = pyops.patch_transformers(tiny_model("llama"))
    ids, mask = random_ids(2, 6), padding_mask(6, [(0, 6), (2, 6)])
    expected = model(ids, mask).logits
    run_batch(model)
    assert torch.equal(model(ids, mask).logits, expected)
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), use_cache=False).logits
    torch.testing.assert_close(packed[:, 3:], model(ids[:, 3:]).logits)


def test_unpatched_models_are_still_switched():
    model = tiny_model("llama", attn_implementation="eager")
    model._supports_flash_attn = False  # or a GPU would have transformers download it
    model.init_continuous_batching()
    assert model.config._attn_implementation == "paged|eager"


@pytest.mark.skipif(KEEPS_WINDOWS, reason="needs a transformers older than 5.16")
def test_a_window_on_an_older_transformers():
    """`generate_batch` only logs its thread's errors, so this calls the model as that thread does."""
    model = pyops.patch_transformers(tiny_model("gpt_oss"))
    with pytest.raises(ValueError, match=r"sliding window needs transformers 5\.16"):
        model(random_ids(1, 3), cu_seq_lens_q=torch.tensor([0, 3]), read_index=[], use_cache=False)
