"""Arguments for the dense projections."""

from .support import FP8, Random


def projection(random, rows, columns, dtype, fp8=False):
    """`linear`'s arguments after `x`."""
    weight, bias = random.normal((rows, columns), dtype, columns**-0.5), random.normal((rows,), dtype)
    if not fp8:
        return {"weight": weight, "bias": bias}
    scales = 2.0 ** (random.integers((rows,), 4) - 8)
    return {"weight": (weight / scales[:, None]).clamp(-448, 448).to(FP8), "bias": bias, "weight_scale": scales}


def qkv_arguments(case, hidden, device, fp8=False):
    """`add_norm_qkv`'s, around the caches of a `Rope`."""
    random, rope = Random(device, case.seed + 1), case.build(device)
    x, residual = random.normal((2, case.tokens, hidden), case.dtype)
    norm = {"x": x, "residual": residual, "norm_weight": random.normal((hidden,), case.dtype), "eps": 1e-5}
    rows = (case.q_heads + 2 * case.kv_heads) * case.dim
    kept = {name: value for name, value in rope.items() if name not in ("q", "k", "v")}
    return norm | projection(random, rows, hidden, case.dtype, fp8) | kept
