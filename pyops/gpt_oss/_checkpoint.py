"""A GPT-OSS checkpoint in either layout: its config, and checking and reading its weights."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyops._runtime import device as _device
from pyops._utils.limits import FLOAT_DTYPES
from pyops.gpt_oss._config import GptOssConfig, is_original_layout, stop_ids_of, with_harmony_stops
from pyops.gpt_oss._names import Piece, Recipes
from pyops.gpt_oss._settings import read_settings
from pyops.loader._checkpoint import Search
from pyops.loader._errors import CheckpointError, count, examples
from pyops.loader._files import Entry, StrPath
from pyops.loader._parameters import why_unfit
from pyops.loader._slices import Part, part_of
from pyops.loader._stream import Reading, _resolve
from pyops.loader._targets import unwrapped

_READING_OPTIONS = ("backend", "progress", "direct_io")
_SEARCH_OPTIONS = ("subfolder", "variant", "revision", "cache_dir", "token", "allow_pickle")
_ADAPTER_WEIGHTS = {"adapter_model.safetensors", "adapter_model.bin"}
_SIZE_OF_120B = 36, 128  # layers and experts

_Module = TypeVar("_Module", bound=nn.Module)


class Checkpoint:
    """Making one reads only the config, so that whatever it rules out is refused before the weights are downloaded."""

    def __init__(self, source: StrPath, device: Any, dtype: torch.dtype, options: Mapping[str, Any]) -> None:
        if unknown := sorted(options.keys() - {*_READING_OPTIONS, *_SEARCH_OPTIONS}):
            raise TypeError(f"from_pretrained() got an unexpected keyword argument {unknown[0]!r}")
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")
        device_type = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
        if device_type not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or a GPU's number, got {device!r}")
        _device.expect_dtype_runs(device_type, dtype)
        self._device = device = _resolve(device)
        _device.expect_kernels(device)
        self._reading = Reading(device=device, **{key: options[key] for key in _READING_OPTIONS if key in options})
        self._search = Search(**{key: options[key] for key in _SEARCH_OPTIONS if key in options})
        self._place = self._search.place_of(source)
        self.entries: dict[str, Entry] = {}  # by their names without torch.compile's `_orig_mod.`

        settings = read_settings(self._place)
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
        search = dataclasses.replace(self._search, key_filter=lambda name: unwrapped(name).startswith(prefix))
        for entry in search.find_in(self._place, self._files):
            if (first := self.entries.setdefault(unwrapped(entry.name), entry)) is not entry:
                raise CheckpointError(f"{self._place} has one tensor twice: as {first.name} and as {entry.name}")
        is_packed = self.is_original or any(name.endswith(("_proj_blocks", "_proj_scales")) for name in self.entries)
        self.config = dataclasses.replace(self.config, mxfp4=is_packed)
        return self._outline(build, self.config)

    def fill(self, module: nn.Module, recipes: Recipes) -> None:
        """Gives a module on the meta device its weights, after checking all of them."""
        targets = module.state_dict()
        scales = recipes.keys() - targets.keys()  # A layer has none until it is given them.
        targets |= dict.fromkeys(scales, torch.empty((), dtype=torch.float32, device="meta"))
        self._check(recipes, targets)
        users: dict[Piece, list[str]] = {}
        for name, pieces in recipes.items():
            for piece in pieces:
                users.setdefault(piece, []).append(name)
        # A piece of a joined weight is freed as soon as it is copied, so that the next can have its memory.
        joined = [name for name, pieces in recipes.items() if len(pieces) > 1]
        weights = {name: torch.empty_like(targets[name], device=self._device) for name in joined}
        for piece, stored in self._read(list(users)):
            name = users[piece][0]
            if name in joined:
                start = sum(earlier.num_rows for earlier in recipes[name][: recipes[name].index(piece)])
                weights[name][start : start + piece.num_rows] = stored
            else:
                weights |= dict.fromkeys(users[piece], stored.to(targets[name].dtype))
        for name in sorted(scales):
            if not (weights[name].isfinite() & (weights[name] > 0)).all():
                stored_name, values = recipes[name][0].name, weights[name].tolist()
                raise CheckpointError(f"{stored_name} of {self._place} must be positive and finite, got {values}")
        module.load_state_dict(weights, assign=True)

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
        if (available := _device.available_bytes(self._device)) is not None and needed > available:
            raise torch.OutOfMemoryError(
                f"the weights of {self._place} need at least {needed / 1e9:.2f} GB of memory, "
                f"and {available / 1e9:.2f} GB is available on {self._device}"
            )
        return module

    def _check(self, recipes: Recipes, targets: Mapping[str, Tensor]) -> None:
        expected = {
            piece.name: targets[name].new_empty(piece.shape) for name, pieces in recipes.items() for piece in pieces
        }
        misfits = []
        for name, entry in self.entries.items():
            if (like := expected.get(name)) is None:
                continue
            is_castable = entry.dtype == like.dtype or (like.is_floating_point() and entry.dtype.is_floating_point)
            if entry.shape != like.shape:
                misfits.append(f"{name} (has shape {list(entry.shape)}, expected {list(like.shape)})")
            elif not is_castable or why_unfit(like, entry.shape, entry.dtype):
                misfits.append(f"{name} (has dtype {entry.dtype}, expected {like.dtype})")
        problems = {
            "missing tensor": [name for name in expected if name not in self.entries],
            "misfit": misfits,
            "unexpected tensor": [name for name in self.entries if name not in expected],
        }
        if found := [f"{count(len(items), noun)}: {examples(items)}" for noun, items in problems.items() if items]:
            raise CheckpointError(f"{self._place} does not match its config.json. {'. '.join(found)}")

    def _read(self, pieces: list[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        """A stream gives each name once, so further pieces of one tensor take further streams."""
        while pieces:
            by_name = {piece.name: piece for piece in pieces}
            parts = [_part_of(entry, by_name[name]) for name, entry in self.entries.items() if name in by_name]
            with closing(self._reading.stream(parts)) as tensors:
                yield from ((by_name[unwrapped(name)], tensor) for name, tensor in tensors)
            pieces = [piece for piece in pieces if piece is not by_name[piece.name]]

    @contextmanager
    def _blaming(self, file: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(f"{file} of {self._place} is not that of a usable GPT-OSS: {error}") from None


def _part_of(entry: Entry, piece: Piece) -> Part:
    cuts = None if piece.part is None else (*[slice(None)] * piece.dim, slice(piece.part.start, piece.part.stop))
    return part_of(entry, lambda name, shape: cuts)
