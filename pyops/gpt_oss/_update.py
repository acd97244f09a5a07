"""Writing a trainer's tensors over a model's weights: all of them or none, and between the steps on every stream."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pyops import loader
from pyops._utils.messages import quoted
from pyops.gpt_oss import _names
from pyops.gpt_oss._formats import Conversion, convert, from_mxfp4, to_mxfp4, unchanged
from pyops.gpt_oss._layer import GptOssLayer
from pyops.gpt_oss._module import place_of
from pyops.gpt_oss._names import PACKED, Piece

if TYPE_CHECKING:
    from pyops.gpt_oss._model import GptOss

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]


class _Route(NamedTuple):
    """How given tensors become some of a rank's weights."""

    pieces: list[Piece]
    weights: list[str]
    rows: slice = slice(None)
    conversion: Conversion | None = None  # None for the one that the weight's dtype calls for


class Update:
    """Making one checks all the tensors, and writes nothing.

    An iterator may free or reuse each tensor's memory for the next, so its tensors are converted as they come, and
    copies in the model's format wait for `write`. Those of a list or a dict are not read until then.
    """

    def __init__(self, model: "GptOss", named_tensors: NamedTensors) -> None:
        if isinstance(named_tensors, str | Tensor) or not isinstance(named_tensors, Iterable):
            raise TypeError(f"named_tensors must be (name, tensor) pairs or a dict, got {type(named_tensors).__name__}")
        if model.norm.is_meta:
            raise ValueError("the model is on the meta device, where weights would be lost: call to_empty first")
        self._model, self._must_copy = model, not isinstance(named_tensors, Sized)
        self._routes: dict[str, list[_Route]] = defaultdict(list)
        for route in _routes(model):
            for piece in route.pieces:
                self._routes[piece.name].append(route)
        self._given: dict[str, str] = {}  # the names under which weights came
        self._halves: dict[str, Tensor] = {}  # blocks that wait for their scales, or the reverse
        self._writes: list[Callable[[], None]] = []

        for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            match pair:
                case str(name), Tensor() as tensor:
                    self._add(loader.unwrapped(name), tensor)
                case _:
                    raise TypeError(f"named_tensors must be (name, tensor) pairs or a dict, but holds {quoted(pair)}")
        for name in self._halves:
            raise ValueError(f"{name} came alone, and dense experts need a matrix's blocks and scales in one call")

    def write(self) -> None:
        for write in self._writes:
            write()

    def _add(self, name: str, tensor: Tensor) -> None:
        if hasattr(tensor, "full_tensor"):
            raise TypeError(f"{name} is a DTensor: give its full_tensor()")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be dense and hold values, got a {tensor.layout} tensor on {tensor.device}")
        if name not in self._routes:
            self._add_cache_scale(name, tensor.detach())
            return
        for weight in [name + suffix for suffix in PACKED] if name.endswith("_proj") else [name]:
            self._claim(weight, name)
        for route in self._routes[name]:
            self._follow(route, name, tensor.detach())

    def _claim(self, weight: str, name: str) -> None:
        if weight in self._given:
            raise ValueError(f"named_tensors has one weight twice: as {self._given[weight]} and as {name}")
        self._given[weight] = name

    def _follow(self, route: _Route, name: str, tensor: Tensor) -> None:
        names = [piece.name for piece in route.pieces]
        self._halves[name] = share = _share(route.pieces[names.index(name)], tensor)
        if not self._halves.keys() >= set(names):
            self._halves[name] = share.clone() if self._must_copy else share
            return
        places = [place_of(self._model, weight, route.rows) for weight in route.weights]
        conversion, targets = route.conversion or places[0][0], [target for _, held in places for target in held]
        sources = [self._halves.pop(each) for each in names]
        if self._must_copy:
            copies = [torch.empty_like(target) for target in targets]
            convert(conversion, sources, copies)
            conversion, sources = unchanged, copies
        self._writes.append(partial(convert, conversion, sources, targets))

    def _add_cache_scale(self, name: str, tensor: Tensor) -> None:
        model = self._model
        found = [
            (index, key, piece)
            for index in range(len(model.layers))
            for key, [piece] in _names.scale_recipes(
                model.config, model._parallel, index, False, {name: tensor}
            ).items()
        ]
        if not found:
            raise ValueError(
                f"the model has no weight {quoted(name)}. Names are those of transformers' GptOssForCausalLM, "
                f"such as 'model.layers.{len(model.layers) - 1}.self_attn.q_proj.weight'"
            )
        for index, key, piece in found:
            self._claim(f"layers.{index}.{key}", name)
            scale = _share(piece, tensor).to(model.norm.device, torch.float32, copy=True).flatten()
            if not (tensor.float().isfinite() & (tensor.float() > 0)).all():
                raise ValueError(f"{name} must be positive and finite, got {tensor.tolist()}")
            self._writes.append(partial(_set_scale, model.layers[index], key, scale))


def _set_scale(layer: GptOssLayer, key: str, scale: Tensor) -> None:
    if getattr(layer, key) is None:
        setattr(layer, key, scale.new_empty(layer.num_kv_heads))
    convert(unchanged, [scale.expand(layer.num_kv_heads)], [getattr(layer, key)])


def _share(piece: Piece, tensor: Tensor) -> Tensor:
    if misfit := piece.misfit(tensor.shape, tensor.dtype):
        raise ValueError(f"{piece.name} {misfit}")
    return tensor if piece.slices is None else tensor[piece.slices]


def _routes(model: "GptOss") -> Iterator[_Route]:
    config, parallel = model.config, model._parallel
    recipes = _names.model_recipes(config, parallel, is_original=False)
    for name, pieces in recipes.items():
        for piece, rows in _names.with_rows(pieces):
            yield _Route([piece], [name], rows)
    if model._is_tied:
        yield _Route(recipes["embedding"], ["unembedding"])
        yield _Route(recipes["unembedding"], ["embedding"])

    others = _names.model_recipes(dataclasses.replace(config, mxfp4=not config.mxfp4), parallel, is_original=False)
    conversion = to_mxfp4 if config.mxfp4 else from_mxfp4
    for index in range(config.num_hidden_layers):
        for dense in f"layers.{index}.experts.gate_up", f"layers.{index}.experts.down":
            packed = [dense + suffix for suffix in PACKED]
            given, held = ([dense], packed) if config.mxfp4 else (packed, [dense])
            yield _Route([others[name][0] for name in given], held, conversion=conversion)


class Streams:
    """The CUDA streams that a model has run on. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._seen: set[torch.cuda.Stream] = set()

    def __reduce__(self) -> tuple[type["Streams"], tuple[()]]:
        return Streams, ()

    def note(self, device: torch.device) -> None:
        """A graph is replayed on the stream of its request's prefill, not on the one that captured it."""
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self._seen.add(torch.cuda.current_stream(device))

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        """Work on the current stream follows what the others have queued, and precedes what they queue later."""
        others = [stream for stream in self._seen.copy() if stream.device == device]
        for stream in others:
            torch.cuda.current_stream(device).wait_stream(stream)
        try:
            yield
        finally:
            for stream in others:
                stream.wait_stream(torch.cuda.current_stream(device))
