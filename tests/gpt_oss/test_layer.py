"""`GptOssLayer`, driven as an engine drives it."""

import copy
from itertools import accumulate

import pytest
import torch
import transformers

from pyops import DenseExperts
from pyops.gpt_oss import GptOssConfig, GptOssLayer, PagedBatch
from tests.ops.caches import empty_caches
from tests.ops.support import FP8, Random, assert_same_bits, grid, int32, laid_out

from .checkpoints import LAYOUTS, NUM_LAYERS, WINDOW, random_ids, tiny_config
from .support import assert_close, load

LENGTHS = [45, 37, 26]
# The sequence, start and stop of each step's spans. The second has a decode, a further chunk and a whole prefill.
STEPS = [
    [(0, 0, 43), (1, 0, 9)],
    [(0, 43, 44), (1, 9, 36), (2, 0, 25)],
    [(2, 25, 26), (0, 44, 45), (1, 36, 37)],
]


class Engine:
    """Gives each sequence pages in a shuffled order."""

    def __init__(self, layer, layout="separate", page_size=16, dtype=torch.float32):
        self.layer, self.page_size = layer, page_size
        num_pages = len(LENGTHS) * (max(LENGTHS) // page_size + 1)
        self.table = torch.randperm(num_pages, generator=torch.Generator().manual_seed(0)).view(len(LENGTHS), -1).int()
        self.caches = empty_caches(layout, num_pages, page_size, layer.num_kv_heads, 64, dtype, "cpu")

    def batch(self, spans, padding=0):
        tokens = torch.tensor([(s, position) for s, start, stop in spans for position in range(start, stop)])
        (owners, positions), pad = tokens.T, torch.full([padding], -1)
        slots = self.table[owners, positions // self.page_size] * self.page_size + positions % self.page_size
        sequences, starts, stops = int32(spans, "cpu").T.contiguous()
        fields = torch.cat([positions, pad + 1]), torch.cat([slots, pad]), self.table[sequences], stops
        if len(tokens) + padding == len(spans):
            return PagedBatch(*fields)
        q_lens = (stops - starts).tolist()
        return PagedBatch(*fields, int32([0, *accumulate(q_lens)], "cpu"), max(q_lens))

    def run(self, inputs, padding=0):
        """Each sequence's hidden states after the layer, given those before it. Padding tokens are NaN."""
        outputs = [torch.full_like(each, torch.nan) for each in inputs]
        for spans in STEPS:
            rows = [inputs[sequence][start:stop] for sequence, start, stop in spans]
            x = torch.cat([*rows, inputs[0].new_full((padding, 96), torch.nan)])
            x, residual = self.layer(x / 4, x * 3 / 4, self.batch(spans, padding), *self.caches)
            parts = (x + residual).split([*map(len, rows), padding])
            for (sequence, start, stop), part in zip(spans, parts[:-1], strict=True):
                outputs[sequence][start:stop] = part
        return outputs


@pytest.fixture(scope="module")
def states(reference):
    """transformers' hidden states before each layer, by layer and sequence."""
    runs = [reference(torch.tensor([random_ids(n, seed=n)]), output_hidden_states=True) for n in LENGTHS]
    return [[run.hidden_states[index][0] for run in runs] for index in range(NUM_LAYERS)]


@grid(("layout", "page_size"), [("separate", 5), ("lightllm", 1), ("vllm", 16), ("vllm", 64)])
@grid("index", [0, 1])
def test_mixed_batches_match_transformers(model, states, index, layout, page_size):
    assert_close(Engine(model.layers[index], layout, page_size).run(states[index]), states[index + 1])


@grid("layout", ["mxfp4", "dense"])
def test_padding_tokens_write_nothing_and_change_nothing(folders, states, layout):
    engine = Engine(GptOssLayer.from_pretrained(folders[layout], 0, dtype=torch.float32))
    assert_close(engine.run(states[0], padding=3), states[1])
    for cache in engine.caches:
        cache.zero_()
    engine.run(states[0], padding=3)
    assert [int(cache.any(dim=(2, 3)).sum()) for cache in engine.caches] == [sum(LENGTHS)] * 2


def test_an_fp8_cache(model, states):
    outputs, expected = torch.cat(Engine(model.layers[0], dtype=FP8).run(states[0])), torch.cat(states[1])
    assert 1e-3 < ((outputs - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1


@grid("field", ["positions", "slots"])
@grid("value", [-7, 10**6])
def test_a_token_out_of_range_is_not_cached(model, states, field, value):
    engine = Engine(model.layers[0])
    batch = engine.batch([(0, 0, 3)])
    getattr(batch, field)[2] = value
    engine.layer(states[0][0][:3], None, batch, *engine.caches)
    assert [int(cache.isfinite().all(dim=(2, 3)).sum()) for cache in engine.caches] == [2, 2]


@grid("layout", LAYOUTS)
def test_from_pretrained_reads_one_layer(folders, states, layout):
    layer = GptOssLayer.from_pretrained(folders[layout], 1, dtype=torch.float32)
    assert (layer.window, layer.num_kv_heads) == (None, 2)
    assert_close(Engine(layer).run(states[1]), states[2])


@grid("make", [dict, transformers.GptOssConfig.from_dict, GptOssConfig.from_dict])
@grid("place", ["cpu", "meta"])
def test_any_kind_of_config_and_a_state_dict(model, states, make, place):
    with torch.device(place):
        layer = GptOssLayer(make(tiny_config(quantization_config={"quant_method": "mxfp4"})), 0, dtype=torch.float32)
    layer.load_state_dict(model.layers[0].state_dict(), assign=place == "meta")
    assert layer.window == WINDOW
    assert_close(Engine(layer).run(states[0]), states[1])


@grid("layout", ["mxfp4", "dense"])
def test_a_copy_cast_to_another_dtype_keeps_exact_positions(folders, states, layout):
    layer = GptOssLayer.from_pretrained(folders[layout], 0, dtype=torch.float32)
    assert_close(Engine(copy.deepcopy(layer).bfloat16().float()).run(states[0]), states[1])


def test_x_is_kept_and_residual_is_updated_in_place(model, states):
    engine, x = Engine(model.layers[0]), states[0][0].clone()
    arguments, residual = (engine.batch([(0, 0, len(x))]), *engine.caches), torch.zeros_like(x)
    first, later = engine.layer(x, None, *arguments), engine.layer(x, residual, *arguments)
    assert later[1] is residual
    assert_same_bits(first, later)
    assert_same_bits(x, states[0][0])


@grid("layout", ["mxfp4", "dense"])
def test_no_tokens(folders, layout):
    layer, none = GptOssLayer.from_pretrained(folders[layout], 0, dtype=torch.float32), int32([], "cpu")
    results = layer(torch.empty(0, 96), None, PagedBatch(none, none, none.view(0, 1), none), *Engine(layer).caches)
    assert [each.shape for each in results] == [(0, 96)] * 2


def test_compiles_to_one_graph(model, states):
    layer = torch.compile(model.layers[0], fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(Engine(layer, "vllm").run(states[0]), states[1])


def test_a_first_layer_compiles_with_fp8_and_invariance(folders, states):
    layer = GptOssLayer.from_pretrained(folders["mxfp4"], 0, dtype=torch.float32, dense_dtype=FP8)
    engine, x = Engine(layer), states[0][0]
    arguments = x, None, engine.batch([(0, 0, len(x))]), *engine.caches
    with torch.no_grad():
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments, batch_invariant=True)
    assert_same_bits(compiled, layer(*arguments, batch_invariant=True))


@grid("dense_dtype", [None, FP8])
@grid("layout", ["mxfp4", "dense"])
def test_batch_invariance(folders, device, layout, dense_dtype):
    layer = GptOssLayer.from_pretrained(folders[layout], 0, device=device, dense_dtype=dense_dtype)
    if layer._waits_for_gpu():
        pytest.skip("these experts are not invariant on this GPU")
    x = Random(device).normal((300, 96), torch.bfloat16)

    def in_chunks(*sizes):
        caches, results, table = x.new_empty(2, 1, 304, 2, 64), [], int32([[0]], device)
        for places in torch.arange(len(x), device=device).split(sizes):
            batch = PagedBatch(places, places, table, places[-1:].int() + 1, int32([0, len(places)], device))
            results.append(torch.stack(layer(x[places], -x[places] / 2, batch, *caches, batch_invariant=True)))
        return torch.cat(results, dim=1)

    assert_same_bits(in_chunks(1, 2, 1, 8, 16, 17, 65, 190), in_chunks(300))


def test_experts_that_cannot_be_invariant_are_refused_at_the_call(folders, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(DenseExperts, "_waits_for_gpu", lambda self: True)
    model = load(folders["dense"], torch.float16, device=device)
    x, residual = model.embedding[:1].clone(), model.embedding[:1].clone()
    zero, caches = int32([0], device), x.new_zeros(2, 1, 16, 2, 64)
    with pytest.raises(ValueError, match="batch_invariant=True takes DenseExperts"):
        model.layers[0](x, residual, PagedBatch(zero, zero, zero[None], zero + 1), *caches, batch_invariant=True)
    assert_same_bits(residual, x)
    with pytest.raises(ValueError, match="batch_invariant=True takes DenseExperts"):
        model.stream([1], 1, batch_invariant=True)


FAULTS = {
    "x/dtype": torch.Tensor.bfloat16,
    "x/width": lambda x: x[:, :64],
    "x/batched": lambda x: x[None],
    "residual/rows": lambda residual: residual[1:],
    "batch/type": tuple,
    "positions/length": lambda positions: positions[1:],
    "positions/device": lambda positions: positions.to("meta"),
    "slots/dtype": torch.Tensor.float,
    "page_table/dtype": torch.Tensor.long,
    "page_table/rows": lambda table: table[1:],
    "page_table/device": lambda table: table.to("meta"),
    "kv_lens/type": torch.Tensor.tolist,
    "q_offsets/length": lambda offsets: offsets[1:],
    "max_q_len/negative": lambda _: -1,
    "max_q_len/type": float,
    "k_cache/heads": lambda cache: cache[:, :, :1],
    "k_cache/strides": lambda cache: laid_out(cache, "every_other"),
    "v_cache/strides": lambda cache: laid_out(cache, "odd_rows"),
    "v_cache/dtype": torch.Tensor.half,
    "v_cache/device": lambda cache: cache.to("meta"),
}


@grid("fault", FAULTS)
def test_a_bad_argument_is_named_before_anything_is_written(model, fault):
    engine, name = Engine(model.layers[0]), fault.partition("/")[0]
    batch, residual = engine.batch([(0, 0, 3), (1, 0, 2)]), torch.ones(5, 96)
    arguments = {"x": torch.ones(5, 96), "residual": residual, "batch": batch}
    arguments["k_cache"], arguments["v_cache"] = engine.caches
    if name in PagedBatch._fields:
        arguments["batch"] = batch._replace(**{name: FAULTS[fault](getattr(batch, name))})
    else:
        arguments[name] = FAULTS[fault](arguments[name])
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        engine.layer(**arguments)
    assert (residual == 1).all()
    assert all(cache.isnan().all() for cache in engine.caches)


@grid(
    ("arguments", "error", "named"),
    [
        ({"index": NUM_LAYERS}, ValueError, "index"),
        ({"index": -1}, ValueError, "index"),
        ({"config": "config.json"}, TypeError, "config"),
        ({"config": {"model_type": "llama"}}, ValueError, "llama"),
        ({"group": 2}, TypeError, "group"),
        ({"dtype": torch.float64}, ValueError, "dtype"),
    ],
)
def test_bad_arguments_to_the_constructor(arguments, error, named):
    with pytest.raises(error, match=named):
        GptOssLayer(**{"config": tiny_config(), "index": 0} | arguments)
