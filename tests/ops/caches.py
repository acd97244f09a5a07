"""Paged caches as engines lay them out, and the forms that an FP8 cache's scales take."""

import torch

from .support import FP8, laid_out, nans

CACHE_LAYOUTS = ["separate", "lightllm", "vllm", "unlike"]
SCALES = ["unscaled", "float", "scalar", "one_element", "per_head", "strided", "expanded", "float_and_tensor"]


def empty_caches(layout, pages, page_size, heads, dim, dtype, device):
    """(k_cache, v_cache), full of NaN."""

    def room(*shape):
        return nans(shape, dtype, device)

    match layout:
        case "separate":
            return room(pages, page_size, heads, dim), room(pages, page_size, heads, dim)
        case "lightllm":
            return room(pages, page_size, 2 * heads, dim).split(heads, dim=2)
        case "vllm":
            return room(pages, heads, page_size, 2 * dim).transpose(1, 2).split(dim, dim=3)
        case "unlike":  # K and V share no stride
            k_cache = room(pages, page_size, heads, dim + 16)[..., 16:]
            return k_cache, room(heads, page_size, pages, dim).transpose(0, 2)
    raise ValueError(f"unknown layout {layout!r}")


def cache_scales(form, heads, random):
    """`k_scale` and `v_scale` as keywords: unlike each other, not powers of two, and near what calibration gives."""
    k, v = 0.011 + 0.02 * random.normal((2, heads), torch.float32).abs()
    match form:
        case None | "unscaled":
            return {}
        case "float":
            k, v = 0.013, 0.029
        case "scalar":
            k, v = k[0], v[0]
        case "one_element":
            k, v = k[:1], v[:1]
        case "strided":
            k, v = laid_out(k, "every_other"), laid_out(v, "every_other")
        case "expanded":
            k, v = k[:1].expand(heads), v[:1].expand(heads)
        case "float_and_tensor":
            k = 0.013
        case _ if form != "per_head":
            raise ValueError(f"unknown form of scales {form!r}")
    return {"k_scale": k, "v_scale": v}


def every_fp8_code(device):
    """All 256, in order. 0x7F and 0xFF are NaN."""
    return torch.arange(256, device=device).to(torch.uint8).view(FP8)
