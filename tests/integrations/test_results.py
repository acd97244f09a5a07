"""A patched model gives the unpatched results, however it is padded, cached or compiled."""

import copy

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache

import pyops
from tests.integrations.tiny_models import FAMILIES, NUM_EXPERTS, WINDOW, padding_mask, random_ids, tiny_model

LENGTH = 3 * WINDOW
# No padding, less than a window, more than a window, and all but one token.
LEFT_PADDED = [(0, LENGTH), (3, LENGTH), (WINDOW + 3, LENGTH), (LENGTH - 1, LENGTH)]
CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "dynamic_keeping_old_keys": lambda config: DynamicCache(),
    "static": lambda config: StaticCache(config=config, max_cache_len=LENGTH + 5),
}


class Comparison:
    """One set of weights as an fp32 reference on the CPU, and unpatched and patched on the device under test."""

    def __init__(self, family, device, dtype):
        # In bf16 every expert is chosen, so that rounding cannot flip a choice and swamp what is being compared.
        model = tiny_model(family, top_k=2 if dtype == torch.float32 else NUM_EXPERTS).to(dtype)
        self.reference = copy.deepcopy(model).float()
        self.unpatched = model.to(device)
        self.patched = pyops.patch_transformers(copy.deepcopy(self.unpatched))
        # On a GPU, SDPA's treatment of fully padded rows depends on the backend that torch picks.
        self.unpatched.set_attn_implementation("eager")

    @torch.no_grad()
    def check(self, run, run_patched=None):
        expected = run(self.reference)
        tolerance = 1e-4
        if self.patched.dtype != torch.float32:
            tolerance = 3 * (run(self.unpatched).float().cpu() - expected).abs().max().item()
        actual = (run_patched or run)(self.patched)
        torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=0)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cpu", torch.float32), id="cpu-fp32"),
        pytest.param(("cpu", torch.bfloat16), id="cpu-bf16"),
        pytest.param(("cuda", torch.bfloat16), id="cuda-bf16", marks=pytest.mark.cuda),
    ],
)
def models(request, family):
    return Comparison(family, *request.param)


def real_logits(model, ids, mask, **options):
    mask = mask.to(model.device)
    logits = model(ids.to(model.device), attention_mask=mask, **options).logits
    assert logits.isfinite().all()
    return logits[mask.bool()]


def generated_logits(model, *, prompt_tokens, new_tokens=WINDOW + 2, **options):
    """Logits of a left-padded `generate`, made to follow a script so that every model sees the same tokens."""
    script = random_ids(3, prompt_tokens + new_tokens).to(model.device)
    mask = padding_mask(prompt_tokens, [(start, prompt_tokens) for start in (0, 2, prompt_tokens - 1)])

    def follow_script(ids, scores):
        return torch.zeros_like(scores).scatter(1, script[:, ids.shape[1], None], 1.0)

    output = model.generate(
        script[:, :prompt_tokens],
        attention_mask=mask.to(model.device),
        max_new_tokens=new_tokens,
        logits_processor=[follow_script],
        return_dict_in_generate=True,
        output_logits=True,
        **{"disable_compile": True} | options,
    )
    assert torch.equal(output.sequences, script)
    return torch.stack(output.logits)


@pytest.mark.parametrize("length", [1, LENGTH, 150])
def test_no_mask(models, length):
    models.check(lambda model: model(random_ids(2, length).to(model.device)).logits)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    "spans",
    [LEFT_PADDED, [(0, LENGTH), (0, LENGTH - 3), (0, 1)], [(2, 5), (WINDOW + 1, LENGTH - 2), (0, 0)]],
    ids=["left", "right", "both_and_empty"],
)
def test_padded_forward(models, spans, use_cache):
    ids, mask = random_ids(len(spans), LENGTH), padding_mask(LENGTH, spans)
    models.check(lambda model: real_logits(model, ids, mask, use_cache=use_cache))


@pytest.mark.parametrize("owner", ["call", "config", "layers"])
@pytest.mark.parametrize("spans", [None, [(0, LENGTH), (3, LENGTH), (0, 5), (2, 9), (0, 0)]], ids=["no_mask", "padded"])
def test_bidirectional(models, family, spans, owner):
    """Embedding models ask for it in each of these ways. FlashAttention too obeys the layers' own flags."""
    if family == "gpt_oss":
        pytest.skip("its window is refused")
    ids = random_ids(5, LENGTH)

    def run(model, **options):
        if spans is None:
            return model(ids.to(model.device), **options).logits
        return real_logits(model, ids, padding_mask(LENGTH, spans), **options)

    def run_patched(model):
        model = copy.deepcopy(model)
        owners = {"config": [model.config], "layers": [layer.self_attn for layer in model.model.layers]}
        for each in owners.get(owner, []):
            each.is_causal = False
        return run(model, is_causal=False) if owner == "call" else run(model)

    models.check(lambda model: run(model, is_causal=False), run_patched)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("padded", [False, True], ids=["no_mask", "left_padded"])
@pytest.mark.parametrize(
    "chunks",
    [[3, 1, 3, 1, 1, 5, 10], [5, 6, 1, 12], [WINDOW + 4, 1, 11]],
    ids=["fills_window_exactly", "crosses_window", "starts_past_window"],
)
def test_cached_chunks(models, cache, padded, chunks):
    ids = random_ids(len(LEFT_PADDED), LENGTH)
    mask = padding_mask(LENGTH, LEFT_PADDED) if padded else torch.ones_like(ids)

    def run(model):
        past, logits, seen = CACHES[cache](model.config), [], 0
        for chunk in ids.to(model.device).split(chunks, dim=1):
            seen += chunk.shape[1]
            chunk_mask = mask[:, :seen].to(model.device) if padded else None
            logits.append(model(chunk, attention_mask=chunk_mask, past_key_values=past, use_cache=True).logits)
        return torch.cat(logits, dim=1).cpu()[mask.bool()]

    models.check(run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "options",
    [{"prompt_tokens": 4}, {"prompt_tokens": WINDOW + 5}, {"prompt_tokens": WINDOW + 5, "prefill_chunk_size": 5}],
    ids=["short_prompt", "long_prompt", "chunked_prefill"],
)
def test_left_padded_generate(models, cache, options):
    models.check(lambda model: generated_logits(model, cache_implementation=cache, **options))


def test_mask_as_long_as_the_static_cache(models):
    ids, mask = random_ids(len(LEFT_PADDED), LENGTH), padding_mask(LENGTH + 5, LEFT_PADDED)

    def run(model):
        cache = CACHES["static"](model.config)
        logits = model(ids.to(model.device), attention_mask=mask.to(model.device), past_key_values=cache).logits
        return logits[:, -1]

    models.check(run)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"eos_token_id": 0, "prompt_lookup_num_tokens": 3}], ids=["beams", "speculative"]
)
def test_searches_that_reorder_or_crop_the_cache(family, options):
    model = tiny_model(family)
    ids = random_ids(1, 6).repeat(1, 2)
    expected = model.generate(ids, max_new_tokens=12, **options)
    assert torch.equal(pyops.patch_transformers(model).generate(ids, max_new_tokens=12, **options), expected)


@torch.no_grad()
def test_autocast(family, device):
    model = tiny_model(family, top_k=NUM_EXPERTS, experts_implementation="eager")
    ids, mask = random_ids(len(LEFT_PADDED), LENGTH), padding_mask(LENGTH, LEFT_PADDED)
    expected = real_logits(model, ids, mask)
    with torch.autocast(device, torch.bfloat16):
        unpatched = real_logits(model.to(device), ids, mask).float().cpu()
        patched = real_logits(pyops.patch_transformers(model), ids, mask).float().cpu()
    torch.testing.assert_close(patched, expected, atol=3 * (unpatched - expected).abs().max().item(), rtol=0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("padded", [False, True], ids=["no_mask", "left_padded"])
@torch.no_grad()
def test_forward_is_one_graph(family, padded):
    """A full graph also shows that nothing reads a tensor on the host."""
    model = tiny_model(family, experts_implementation="batched_mm")
    ids = random_ids(len(LEFT_PADDED), LENGTH)
    mask = padding_mask(LENGTH, LEFT_PADDED) if padded else None
    expected = model(ids, attention_mask=mask, use_cache=False).logits[:, -1]
    compiled = torch.compile(pyops.patch_transformers(model), fullgraph=True, backend="aot_eager")
    actual = compiled(ids, attention_mask=mask, use_cache=False).logits[:, -1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_a_compiled_forward_records_router_logits():
    model, ids = tiny_model("gpt_oss", experts_implementation="batched_mm").model, random_ids(2, LENGTH)
    expected = model(ids, use_cache=False, output_router_logits=True).router_logits
    compiled = torch.compile(pyops.patch_transformers(model), fullgraph=True, backend="aot_eager")
    actual = compiled(ids, use_cache=False, output_router_logits=True).router_logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_static_generate(family):
    model = tiny_model(family, experts_implementation="batched_mm")
    options = {"prompt_tokens": WINDOW - 2, "new_tokens": 6, "cache_implementation": "static"}
    expected = generated_logits(copy.deepcopy(model), **options)
    config = CompileConfig(fullgraph=True, backend="aot_eager", mode="default")
    config._compile_all_devices = True
    actual = generated_logits(pyops.patch_transformers(model), compile_config=config, disable_compile=False, **options)
    assert hasattr(model, "_compiled_call")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_compiler")
def test_static_generate_in_cuda_graphs():
    """On a GPU, transformers compiles static-cache decoding unasked, with Inductor and CUDA graphs."""
    options = {"prompt_tokens": 6, "cache_implementation": "static"}
    Comparison("llama", "cuda", torch.bfloat16).check(
        lambda model: generated_logits(model, **options),
        lambda model: generated_logits(model, disable_compile=False, **options),
    )
