"""A model's sizes, from either spelling of config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pyops._runtime.config import stop_ids_of
from pyops._utils.limits import HEAD_DIMS, MAX_EXPERTS, MAX_TOP_K
from pyops._utils.values import expect_integer, expect_number, whole
from pyops.gpt_oss._rope import Rope

_WINDOW, _FULL = "sliding_attention", "full_attention"
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_local_experts",
    "num_experts_per_tok",
    "max_position_embeddings",
)
# What the original/ layout calls them.
_ORIGINAL_NAMES = {"num_experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"}
_ORIGINAL_ROPE_NAMES = {
    "rope_theta": "rope_theta",
    "rope_scaling_factor": "factor",
    "initial_context_length": "original_max_position_embeddings",
    "rope_ntk_beta": "beta_fast",
    "rope_ntk_alpha": "beta_slow",
}
_HARMONY_STOP_IDS = (199_999, 200_002, 200_012)  # <|endoftext|>, <|return|>, <|call|>


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssConfig:
    """A model's sizes, under transformers' names. The defaults are gpt-oss-120b's, as in both released configs."""

    vocab_size: int = 201_088
    hidden_size: int = 2880
    intermediate_size: int = 2880
    num_hidden_layers: int = 36
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    head_dim: int = 64
    num_local_experts: int = 128
    num_experts_per_tok: int = 4
    max_position_embeddings: int = 131_072
    sliding_window: int | None = 128
    layer_types: tuple[str, ...] | None = None
    """"sliding_attention" or "full_attention" for each layer. None gives the even layers the window."""
    rms_norm_eps: float = 1e-5
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0
    tie_word_embeddings: bool = False
    rope: Rope = dataclasses.field(default_factory=Rope)
    mxfp4: bool = True
    """Whether the experts are `Mxfp4Experts`; otherwise, `DenseExperts`."""
    stop_ids: tuple[int, ...] = ()
    """The ids that end a reply."""

    def __post_init__(self) -> None:
        for name in _SIZES:
            expect_integer(name, getattr(self, name))
        expect_number("rms_norm_eps", self.rms_norm_eps, may_be_zero=True)
        expect_number("swiglu_alpha", self.swiglu_alpha)
        expect_number("swiglu_limit", self.swiglu_limit)
        most_chosen = min(MAX_TOP_K, self.num_local_experts)
        for name, is_valid, expected in (
            ("head_dim", self.head_dim in HEAD_DIMS, "64 or 128"),
            ("hidden_size", self.hidden_size % 32 == 0, "a multiple of 32"),
            ("intermediate_size", self.intermediate_size % 32 == 0, "a multiple of 32"),
            (
                "num_attention_heads",
                self.num_attention_heads % self.num_key_value_heads == 0,
                f"a multiple of the {self.num_key_value_heads} KV heads",
            ),
            ("num_local_experts", self.num_local_experts <= MAX_EXPERTS, f"at most {MAX_EXPERTS}"),
            ("num_experts_per_tok", self.num_experts_per_tok <= most_chosen, f"at most {most_chosen}"),
            ("rope", isinstance(self.rope, Rope), "a pyops.gpt_oss.Rope"),
            (
                "layer_types",
                self.layer_types is None or _are_layer_types(self.layer_types, self.num_hidden_layers),
                f"{_WINDOW!r} or {_FULL!r} for each of the {self.num_hidden_layers} layers",
            ),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}")
        if self.layer_types is None or _WINDOW in self.layer_types:
            expect_integer("sliding_window", self.sliding_window)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "GptOssConfig":
        """From the contents of config.json, in the Hugging Face layout or the `original/` one."""
        is_original = is_original_layout(values)
        if not is_original and values.get("model_type") != "gpt_oss":
            raise ValueError(f"model_type must be 'gpt_oss', got {values.get('model_type')!r}")
        for name in "attention_bias", "is_causal":
            if not values.get(name, True):
                raise ValueError(f"{name} must be true, as in GPT-OSS, got {values[name]!r}")
        for name in "per_layer_config", "configuration_files":
            if values.get(name):
                raise ValueError(f"{name} is not supported: one config must describe every layer")
        if (method := _section(values, "quantization_config").get("quant_method")) not in (None, "mxfp4"):
            raise ValueError(f"quant_method must be 'mxfp4' or absent, got {method!r}")
        chosen = values.get("experts_per_token", cls.num_experts_per_tok)
        if not is_original and "num_experts_per_tok" not in values and chosen != cls.num_experts_per_tok:
            raise ValueError(f"experts_per_token is {chosen!r}, but transformers ignores it: add num_experts_per_tok")

        fields = {new: values[old] for old, new in _ORIGINAL_NAMES.items() if old in values}
        fields |= {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}
        fields |= {name: whole(fields[name]) for name in (*_SIZES, "sliding_window") if name in fields}
        if isinstance(fields.get("layer_types"), list):
            fields["layer_types"] = tuple(fields["layer_types"])
        fields["mxfp4"] = is_original or method == "mxfp4"
        if is_original:
            rope = Rope(**{new: values[old] for old, new in _ORIGINAL_ROPE_NAMES.items() if old in values})
            fields.setdefault("max_position_embeddings", round(rope.original_max_position_embeddings * rope.factor))
            fields.update(rope=rope, stop_ids=_HARMONY_STOP_IDS)
        else:
            fields.update(rope=_rope_of(values), stop_ids=with_harmony_stops(stop_ids_of(values)))
        return cls(**fields)

    def window_of(self, index: int) -> int | None:
        """How many keys a query of that layer sees; None if all."""
        has_window = index % 2 == 0 if self.layer_types is None else self.layer_types[index] == _WINDOW
        return self.sliding_window if has_window else None


def as_config(config: Any) -> GptOssConfig:
    """Also takes a dict, or transformers' config."""
    if isinstance(config, GptOssConfig):
        return config
    values = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(values, Mapping):
        raise TypeError(f"config must be a GptOssConfig, ours or transformers', or a dict, got {type(config).__name__}")
    return GptOssConfig.from_dict(values)


def is_original_layout(values: Mapping[str, Any]) -> bool:
    return "model_type" not in values and "num_experts" in values and "experts_per_token" in values


def with_harmony_stops(ids: tuple[int, ...]) -> tuple[int, ...]:
    """A turn in harmony ends with `<|return|>` or `<|call|>`, but early checkpoints do not list the latter."""
    is_harmony = any(each in _HARMONY_STOP_IDS for each in ids)
    return tuple(dict.fromkeys(ids + _HARMONY_STOP_IDS[1:])) if is_harmony else ids


def _are_layer_types(kinds: object, count: int) -> bool:
    return isinstance(kinds, tuple | list) and len(kinds) == count and all(kind in (_WINDOW, _FULL) for kind in kinds)


def _section(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = values.get(name) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"{name} must be an object, got {section!r}")
    return section


def _rope_of(values: Mapping[str, Any]) -> Rope:
    """What is left out, null or said twice means what it does to transformers."""
    stated = _section(values, "rope_scaling") or _section(values, "rope_parameters")
    theta = stated.get("rope_theta", values.get("rope_theta", Rope.rope_theta))
    if stated.get("partial_rotary_factor", values.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError("partial_rotary_factor must be 1: whole heads are rotated")
    if _WINDOW in stated or _FULL in stated:
        raise ValueError("rope_parameters for each type of layer are not supported: give one set for all")
    if not stated and values.get("rope_parameters") is None:
        stated = {"rope_type": "yarn", **dataclasses.asdict(Rope())}

    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind == "default":
        return Rope(rope_theta=theta, factor=1.0)
    if kind != "yarn":
        raise ValueError(f"rope_type must be 'yarn' or 'default', got {kind!r}")
    if "factor" not in stated:
        raise ValueError("YaRN needs a factor")
    if stated.get("mscale") and stated.get("mscale_all_dim") and stated.get("attention_factor") is None:
        raise ValueError("YaRN's mscale and mscale_all_dim are not supported: give its attention_factor")

    context = values.get("max_position_embeddings", GptOssConfig.max_position_embeddings)
    key = "original_max_position_embeddings"
    original = values.get(key) or stated.get(key) or context
    stretch = expect_number("max_position_embeddings", context) / expect_number(key, original)
    return Rope(
        rope_theta=theta,
        factor=stretch if stated["factor"] is None else stated["factor"],
        original_max_position_embeddings=original,
        beta_fast=stated.get("beta_fast") or Rope.beta_fast,
        beta_slow=stated.get("beta_slow") or Rope.beta_slow,
        truncate=stated.get("truncate", True) or False,
        attention_factor=stated.get("attention_factor"),
    )
