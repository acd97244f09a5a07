"""A GPT-OSS checkpoint in either layout: its config, and checking and reading its weights."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyops import loader
from pyops._runtime.config import stop_ids_of
from pyops._runtime.device import available_bytes, expect_dtype_runs, expect_kernels
from pyops._utils.limits import FLOAT_DTYPES
from pyops._utils.messages import summary
from pyops.gpt_oss._config import GptOssConfig, is_original_layout, with_harmony_stops
from pyops.gpt_oss._formats import FP8, convert
from pyops.gpt_oss._module import place_of
from pyops.gpt_oss._names import SCALE_NAMES, Piece, Recipes, with_rows
from pyops.loader import CheckpointError

_STREAMER_OPTIONS = ("backend", "progress", "direct_io")
_CHECKPOINT_OPTIONS = ("subfolder", "variant", "revision", "cache_dir", "token", "allow_pickle")
_ADAPTER_WEIGHTS = {"adapter_model.safetensors", "adapter_model.bin"}
_SCALE_ENDINGS = tuple(f".{each}" for spellings in SCALE_NAMES.values() for each in spellings)
_SIZE_OF_120B = 36, 128  # layers and experts

_Module = TypeVar("_Module", bound=nn.Module)


class Checkpoint:
    """Making one reads only the config, so that whatever it rules out is refused before the weights are downloaded."""

    def __init__(self, source: loader.StrPath, device: Any, dtype: torch.dtype, options: dict[str, Any]) -> None:
        if unknown := sorted(options.keys() - {*_STREAMER_OPTIONS, *_CHECKPOINT_OPTIONS}):
            raise TypeError(f"from_pretrained() got an unexpected keyword argument {unknown[0]!r}")
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
        device_type = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
        if device_type not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, got {device!r}")
        expect_dtype_runs(device_type, dtype)
        reading = {key: options.pop(key) for key in _STREAMER_OPTIONS if key in options}
        self._streamer = loader.Streamer(device=device, **reading)
        expect_kernels(self._streamer.torch_device)
        self._checkpoint = loader.Checkpoint(source, **options)
        settings, self._place = self._checkpoint.read_settings(), self._checkpoint.place
        self.settings = settings
        self.tensors: dict[str, loader.TensorInfo] = {}  # by their names without torch.compile's `_orig_mod.`

        self.is_original = is_original_layout(settings.config)
        with self._blaming("config.json"):
            self.config = GptOssConfig.from_dict(settings.config)
        with self._blaming("generation_config.json"):
            if stop_ids := stop_ids_of(settings.generation):
                self.config = dataclasses.replace(self.config, stop_ids=with_harmony_stops(stop_ids))
        self._files = self._chosen_files(settings.config.get("transformers_weights"))
        if dtype == torch.float16 and (self.config.num_hidden_layers, self.config.num_local_experts) == _SIZE_OF_120B:
            warnings.warn("gpt-oss-120b's activations are reported to overflow float16: use bfloat16", stacklevel=3)

    def prepare(self, build: Callable[[GptOssConfig], _Module], prefix: str = "") -> _Module:
        """Checks the files of the tensors whose names start so, and builds their module on the meta device.

        The tensors, not the config, say if the experts are MXFP4. Until they are downloaded, the smaller is assumed.
        """
        self._outline(build, dataclasses.replace(self.config, mxfp4=True))
        self._checkpoint.key_filter = lambda name: loader.unwrapped(name).startswith(prefix)
        for info in self._checkpoint.find(self._files):
            if (first := self.tensors.setdefault(loader.unwrapped(info.name), info)) is not info:
                raise CheckpointError(f"{self._place} has one tensor twice: as {first.name} and as {info.name}")
        is_packed = self.is_original or any(name.endswith(("_proj_blocks", "_proj_scales")) for name in self.tensors)
        self.config = dataclasses.replace(self.config, mxfp4=is_packed)
        return self._outline(build, self.config)

    def fill(self, module: nn.Module, recipes: Recipes) -> None:
        """Gives a module on the meta device its weights, after checking all of them."""
        self._check(recipes)
        dtypes = {name: tensor.dtype for name, tensor in module.state_dict().items()}
        scales = recipes.keys() - dtypes.keys()  # A layer has none for its cache until it is given them.
        for path, _, key in (name.rpartition(".") for name in scales):
            layer: Any = module.get_submodule(path)
            setattr(layer, key, torch.empty(layer.num_kv_heads, dtype=torch.float32, device="meta"))
        for path, _, key in (name.rpartition(".") for name in dtypes if dtypes[name] == FP8):
            owner, device = module.get_submodule(path), self._streamer.torch_device  # Nothing stored is their scales.
            setattr(owner, f"{key}_scale", torch.empty_like(getattr(owner, f"{key}_scale"), device=device))

        uses: dict[str, list[tuple[Piece, loader.Destination]]] = {name: [] for name in self.tensors}  # in stored order
        for name, pieces in recipes.items():
            for piece, rows in with_rows(pieces):
                destination = loader.Destination(name)
                if name in scales:
                    destination = loader.Destination(name, (piece.name,), self._load_scale)
                elif len(pieces) > 1 or dtypes[name] == FP8:
                    destination = loader.Destination(name, (module, name, rows), _load_rows)
                uses[piece.name].append((piece, destination))
        plan = {loader.slice_of(self.tensors[name], piece.slices): [to] for name in uses for piece, to in uses[name]}
        loader.fill(module, self._streamer, plan)

    def fill_by_name(self, module: nn.Module) -> None:
        """`fill` for a module whose parameters have the stored names. An FP8 cache's scales are left out."""
        self.tensors = {name: info for name, info in self.tensors.items() if not name.endswith(_SCALE_ENDINGS)}
        self.fill(module, {name: [Piece(name, tuple(each.shape))] for name, each in module.named_parameters()})

    def _load_scale(self, scale: Tensor, stored: Tensor, name: str) -> None:
        """One number stands for every head."""
        if not (scale.copy_(stored.flatten()).isfinite() & (scale > 0)).all():
            raise CheckpointError(f"{name} of {self._place} must be positive and finite, got {stored.tolist()}")

    def _chosen_files(self, named: object) -> list[str] | None:
        """transformers reads the weights that the config names, if it does, and puts any adapter on top."""
        files = self._place.list_files()
        if "adapter_config.json" in files and not _ADAPTER_WEIGHTS.isdisjoint(files):
            raise CheckpointError(
                f"{self._place} has a PEFT adapter, which pyops does not apply: "
                "merge it into the weights, or remove adapter_config.json to load them without it"
            )
        if named is not None and named not in files:
            raise CheckpointError(f"{self._place} has no file {named!r}, the transformers_weights of its config.json")
        return None if named is None else [str(named)]

    def _outline(self, build: Callable[[GptOssConfig], _Module], config: GptOssConfig) -> _Module:
        """Linux grants more host memory than it has, and would kill the process partway through the load."""
        with torch.device("meta"):
            module = build(config)
        needed = sum(tensor.nbytes for tensor in module.state_dict().values())
        device = self._streamer.torch_device
        if (available := available_bytes(device)) is not None and needed > available:
            raise torch.OutOfMemoryError(
                f"the weights of {self._place} need at least {needed / 1e9:.2f} GB of memory, "
                f"and {available / 1e9:.2f} GB is available on {device}"
            )
        return module

    def _check(self, recipes: Recipes) -> None:
        expected = {piece.name: piece for pieces in recipes.values() for piece in pieces}
        missing, misfits = [], []
        for name, piece in expected.items():
            if (info := self.tensors.get(name)) is None:
                missing.append(name)
            elif misfit := piece.misfit(info.shape, info.dtype):
                misfits.append(f"{name} ({misfit})")
        unexpected = [name for name in self.tensors if name not in expected]
        if found := summary({"missing tensor": missing, "misfit": misfits, "unexpected tensor": unexpected}):
            raise CheckpointError(f"{self._place} does not match its config.json. {found}")

    @contextmanager
    def _blaming(self, file: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(f"{file} of {self._place} is not that of a usable GPT-OSS: {error}") from None


def _load_rows(_weight: Tensor, stored: Tensor, module: nn.Module, name: str, rows: slice) -> None:
    conversion, targets = place_of(module, name, rows)
    convert(conversion, [stored], targets)
