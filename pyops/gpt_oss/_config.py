"""A model's sizes, from either spelling of config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pyops.gpt_oss._rope import Rope
from pyops.gpt_oss._values import expect_integer, expect_number, is_integer
from pyops.ops._limits import HEAD_DIMS, MAX_EXPERTS, MAX_TOP_K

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
            if values.get(name) is False:
                raise ValueError(f"{name} must be true, as in GPT-OSS, got false")
        if (method := _section(values, "quantization_config").get("quant_method")) not in (None, "mxfp4"):
            raise ValueError(f"quant_method must be 'mxfp4' or absent, got {method!r}")

        fields = {new: values[old] for old, new in _ORIGINAL_NAMES.items() if old in values}
        fields |= {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}
        if isinstance(fields.get("layer_types"), list):
            fields["layer_types"] = tuple(fields["layer_types"])
        fields["mxfp4"] = is_original or method == "mxfp4"
        if is_original:
            rope = Rope(**{new: values[old] for old, new in _ORIGINAL_ROPE_NAMES.items() if old in values})
            fields.setdefault("max_position_embeddings", round(rope.original_max_position_embeddings * rope.factor))
            fields.update(rope=rope, stop_ids=_HARMONY_STOP_IDS)
        else:
            fields.update(rope=_rope_of(values), stop_ids=stop_ids_of(values))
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


def stop_ids_of(values: Mapping[str, Any]) -> tuple[int, ...]:
    """From config.json or generation_config.json."""
    stored = values.get("eos_token_id")
    ids = () if stored is None else tuple(stored) if isinstance(stored, list | tuple) else (stored,)
    if not all(map(is_integer, ids)):
        raise ValueError(f"eos_token_id must be an id or a list of ids, got {stored!r}")
    return ids


def _are_layer_types(kinds: object, count: int) -> bool:
    return isinstance(kinds, tuple | list) and len(kinds) == count and all(kind in (_WINDOW, _FULL) for kind in kinds)


def _section(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Without the keys that are null."""
    section = values.get(name) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"{name} must be an object, got {section!r}")
    return {key: value for key, value in section.items() if value is not None}


def _rope_of(values: Mapping[str, Any]) -> Rope:
    stated = _section(values, "rope_scaling") or _section(values, "rope_parameters")
    theta = {"rope_theta": stated.get("rope_theta", values.get("rope_theta", Rope.rope_theta))}
    if not stated:
        return Rope(**theta)
    if stated.get("partial_rotary_factor", values.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError("partial_rotary_factor must be 1: whole heads are rotated")
    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind == "default":
        return Rope(**theta, factor=1.0)
    if kind != "yarn":
        raise ValueError(f"rope_type must be 'yarn' or 'default', got {kind!r}")
    if "mscale" in stated and "mscale_all_dim" in stated and "attention_factor" not in stated:
        raise ValueError("YaRN's mscale and mscale_all_dim are not supported: give its attention_factor")

    # What is left out means what it does to transformers, which rounds the ramp unless told not to.
    original = values.get("original_max_position_embeddings", values.get("max_position_embeddings"))
    fields: dict[str, Any] = {"truncate": True, "factor": None}
    fields["original_max_position_embeddings"] = original or GptOssConfig.max_position_embeddings
    fields |= {field.name: stated[field.name] for field in dataclasses.fields(Rope) if field.name in stated}
    return Rope(**fields | theta)
