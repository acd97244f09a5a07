"""`sample` against its formula in float64, and against transformers' own warpers."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import pyops

from .support import FLOAT_DTYPES, LAYOUTS, Random, assert_same_bits, grid, laid_out, moved

VOCAB = 201_088
SLACK = 1e-5  # of a probability: the kernel's masses come from fp32
BELOW_ONE = math.nextafter(1, 0)
DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
OPTIONS = [
    {},
    {"temperature": 0.6},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 900, "temperature": 3.0},  # more than the row has segments
    {"top_p": 0.3},
    {"top_p": 0.95, "temperature": 0.8},
    {"min_p": 0.05, "temperature": 1.5},
    {"top_k": 40, "top_p": 0.8},
    {"top_k": 3000, "top_p": 0.9, "min_p": 0.01, "temperature": 1.3},
]


def as_tensors(rows, device):
    """Each row's options, as the arguments of one call."""
    return {
        name: torch.tensor([row.get(name, value) for row in rows], device=device) for name, value in DEFAULTS.items()
    }


def probabilities(logits, temperature, top_k, top_p, min_p):
    """A token stays if those with larger logits number under `top_k`, and hold under `top_p`."""
    values, groups, counts = logits.double().unique(return_inverse=True, return_counts=True)
    masses = ((values - values[-1]) / temperature).exp()
    if top_k:
        masses *= counts.sum() - counts.cumsum(0) < top_k
    shares = masses * counts / (masses * counts).sum()
    masses *= (1 - shares.cumsum(0) < top_p) & (masses >= min_p)
    return masses[groups] / (masses * counts).sum()


def is_drawn(token, shares, uniform):
    before = shares[:token].sum()
    return token >= 0 and shares[token] > 0 and before - SLACK <= uniform <= before + shares[token] + SLACK


def check_sample(logits, rows, device):
    """`logits` are on the CPU, and `rows` has each one's options."""
    uniforms = torch.rand(len(rows), generator=Random("cpu", logits.shape[1]).generator)
    tokens = pyops.sample(moved(logits, device), uniforms.to(device), **as_tensors(rows, device))
    assert (tokens.dtype, tokens.shape) == (torch.int64, (len(rows),))
    for row, token, uniform, given in zip(logits, tokens.tolist(), uniforms, rows, strict=True):
        options = DEFAULTS | given
        near = (options | {"top_p": options["top_p"] + slack} for slack in (0, -SLACK, SLACK))
        assert any(is_drawn(token, probabilities(row, **each), uniform) for each in near), (given, token, uniform)


def draw(device, logits, uniforms, dtype=torch.float32, **options):
    """From one row, once for each uniform."""
    row = torch.as_tensor(logits, dtype=dtype, device=device)
    uniforms = torch.as_tensor(uniforms, dtype=torch.float64, device=device)
    return pyops.sample(row.expand(len(uniforms), -1), uniforms, **options).tolist()


def support(device, logits, dtype=torch.float32, **options):
    return sorted(set(draw(device, logits, [i / 32 for i in range(32)] + [BELOW_ONE], dtype, **options)))


@grid("dtype", FLOAT_DTYPES)
@grid("vocab", [1, 2, 17, 511, 512, 513, 4099])
def test_small_vocabularies(device, vocab, dtype):
    check_sample(Random("cpu").normal((len(OPTIONS), vocab), dtype, 2), OPTIONS, device)


@grid("dtype", FLOAT_DTYPES)
@grid("spread, mean", [(0.01, 0), (1, -30), (4, 0)])
def test_gpt_oss_vocabulary(device, spread, mean, dtype):
    check_sample((Random("cpu").normal((len(OPTIONS), VOCAB), torch.float32, spread) + mean).to(dtype), OPTIONS, device)


def test_more_segments_than_threads(device):
    rows = [{}, {"top_k": 50}, {"top_p": 0.9}]
    check_sample(Random("cpu").normal((len(rows), 600_001), torch.bfloat16, 2), rows, device)


@grid("options", OPTIONS)
def test_matches_transformers(device, options):
    """Without ties, the middle of each token's interval draws that token."""
    logits = Random("cpu").normal((3001,), torch.float32, 3)
    temperature, top_k, top_p, min_p = (DEFAULTS | options).values()
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    for warper in TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warper(None, scores)
    shares = scores[0].softmax(0)
    tokens = (shares > 10 * SLACK).nonzero()[:, 0]
    tokens = tokens[shares[tokens].argsort()][:: max(1, len(tokens) // 20)]  # the least likely among them
    assert draw(device, logits, (shares.cumsum(0) - shares / 2)[tokens], **options) == tokens.tolist()


@grid("dtype", FLOAT_DTYPES)
def test_equal_logits_stay_or_go_together(device, dtype):
    logits = [0.0, -1.0, 1.0, -0.0, 1.0, 0.0]  # the two largest hold 0.62, and the five largest 0.96
    assert support(device, logits, dtype, top_k=1) == support(device, logits, dtype, top_k=2) == [2, 4]
    assert support(device, logits, dtype, top_k=3) == support(device, logits, dtype, top_k=5) == [0, 2, 3, 4, 5]
    assert support(device, logits, dtype, top_p=0.0) == support(device, logits, dtype, top_p=0.61) == [2, 4]
    assert support(device, logits, dtype, top_p=0.62) == support(device, logits, dtype, top_p=0.95) == [0, 2, 3, 4, 5]
    assert support(device, logits, dtype, min_p=1.0) == [2, 4]


@grid("dtype", FLOAT_DTYPES)
@grid("sign", [1, -1])
def test_neighbouring_values_are_told_apart(device, sign, dtype):
    logits = (sign * (1 + torch.finfo(dtype).eps * torch.arange(4))).sort().values
    assert support(device, logits, dtype, top_k=3) == [1, 2, 3]
    assert support(device, logits, dtype, top_p=0.4) == [2, 3]


def test_top_p_is_a_share_of_what_top_k_leaves(device):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    assert support(device, logits, top_p=0.55) == [0, 1]
    assert support(device, logits, top_p=0.55, top_k=2) == [0]


def test_an_interval_includes_its_start(device):
    ids = [0, 1, 511, 512, 1024, 2047]
    assert draw(device, torch.zeros(2048), [each / 2048 for each in ids]) == ids


@grid("dtype", FLOAT_DTYPES)
def test_temperature_0_takes_the_lowest_id_of_the_largest(device, dtype):
    logits = Random("cpu").normal((VOCAB,), dtype) - 9
    logits[[70_001, 70_002, 150_000]] = torch.tensor([-0.0, 0.0, 0.0], dtype=dtype)
    assert draw(device, logits, [0, BELOW_ONE], dtype, temperature=0, top_k=5, top_p=0.5) == [70_001] * 2


@grid("options", [{}, {"top_k": 100}, {"top_p": 0.999}, {"min_p": 1e-9}, {"temperature": 1e300}])
def test_masked_tokens_are_never_drawn(device, options):
    logits = torch.full((3000,), -math.inf)
    logits[[700, 701, 2500]] = 0
    assert support(device, logits, **options) == [700, 701, 2500]


def test_extreme_logits_and_temperatures(device):
    most = torch.finfo(torch.float32).max
    assert support(device, [-most, most, 0, most], top_k=3, top_p=0.9) == [1, 3]
    assert support(device, [-math.inf, -most, -most], top_k=1, top_p=0.9) == [1, 2]
    assert support(device, [1, 2, 1.999, 2], temperature=1e-300) == [1, 3]


@grid("dtype", FLOAT_DTYPES)
@grid("options", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}])
def test_a_row_without_a_finite_largest_logit_gives_minus_1(device, options, dtype):
    logits = torch.full((5, 1500), -math.inf, dtype=dtype, device=device)
    logits[1:, 7] = 1
    logits[1, -1], logits[2, 600], logits[3, 0] = math.nan, math.inf, -math.nan
    assert pyops.sample(logits, torch.zeros(5, device=device), **options).tolist() == [-1, -1, -1, -1, 7]


@grid(
    "name, values, nearest",
    [
        ("uniforms", [-1, -math.inf, 1, math.inf], [0, 0, BELOW_ONE, BELOW_ONE]),
        ("temperature", [-1, -math.inf, math.inf, math.inf], [0, 0, 1e30, 1e30]),
        ("top_k", [-1, -(2**63), 2**32 + 1, 2**63 - 1], [0, 0, 0, 0]),
        ("top_p", [-1, -math.inf, 2, math.inf], [0, 0, 1, 1]),
        ("min_p", [-1, -math.inf, 2, math.inf], [0, 0, 1, 1]),
    ],
)
def test_a_tensors_values_are_clamped_and_nan_gives_minus_1(device, name, values, nearest):
    logits = Random(device).normal((4, 700), torch.float32)

    def sample(values):
        tensor = torch.tensor(values, dtype=torch.int64 if name == "top_k" else torch.float64, device=device)
        return pyops.sample(logits, **{"uniforms": torch.full((4,), 0.4, device=device), name: tensor}).tolist()

    assert sample(values) == sample(nearest) and min(sample(values)) >= 0
    if name != "top_k":
        assert sample([math.nan, *nearest[1:]]) == [-1, *sample(nearest)[1:]]


@grid("floats, integers", [(torch.float32, torch.int32), (torch.float64, torch.int64)])
def test_numbers_and_tensors_of_any_stride_agree(device, floats, integers):
    logits, uniforms = Random(device).normal((8, 2000), torch.bfloat16, 2), torch.arange(8, device=device) / 8
    options = {"temperature": 1.5, "top_k": 300, "top_p": 0.875, "min_p": 0.03125}
    want = pyops.sample(logits, uniforms, **options)
    for name, value in options.items():
        tensor = torch.full((8,), value, dtype=integers if name == "top_k" else floats, device=device)
        for view in laid_out(tensor, "every_other"), tensor[:1].expand(8):
            got = pyops.sample(logits, laid_out(uniforms.to(floats), "every_other"), **options | {name: view})
            assert_same_bits(got, want, name)


@grid("layout", LAYOUTS)
def test_layout_changes_nothing(device, layout):
    logits, options = Random(device).normal((len(OPTIONS), 1040), torch.bfloat16, 2), as_tensors(OPTIONS, device)
    uniforms = torch.linspace(0, 0.99, len(OPTIONS), device=device)
    want = pyops.sample(logits, uniforms, **options)
    assert_same_bits(pyops.sample(laid_out(logits, layout), uniforms, **options), want)


def test_a_row_gets_the_same_token_in_any_batch(device):
    """The batches have clusters of every size."""
    random, vocab = Random(device), VOCAB if device == "cuda" else 600
    logits, options = random.normal((300, vocab), torch.bfloat16), as_tensors(OPTIONS * 30, device)
    uniforms = torch.rand(300, device=device, generator=random.generator)
    want = pyops.sample(logits, uniforms, **options)
    for rows in slice(0, 0), slice(6, 7), slice(3, 23), slice(100, 160), slice(170, 300):
        got = pyops.sample(logits[rows], uniforms[rows], **{name: each[rows] for name, each in options.items()})
        assert_same_bits(got, want[rows], str(rows))


def test_no_tokens_are_refused(device):
    with pytest.raises(ValueError, match="logits must have at least one token"):
        pyops.sample(torch.zeros(2, 0, device=device), torch.zeros(2, device=device))


def test_compiles_once_for_any_shape(device):
    sample = torch.compile(
        lambda *args, **options: pyops.sample(*args, **options), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, stance in (3, "default"), (9, "fail_on_recompile"):
        arguments = Random(device).normal((rows, 100 * rows), torch.bfloat16), torch.full((rows,), 0.7, device=device)
        options = as_tensors(OPTIONS[:rows], device) | {"top_k": 50}
        with torch.compiler.set_stance(stance):
            assert_same_bits(sample(*arguments, **options), pyops.sample(*arguments, **options))
