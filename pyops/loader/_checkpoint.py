"""From a source to the list of its tensors: finds the files, and checks each."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyops._utils.messages import count, examples, quoted
from pyops.loader import _header, _json, _pickle, _selection
from pyops.loader._files import CheckpointError, DamagedFileError, StrPath, TensorInfo, examine
from pyops.loader._places import Folder, Repository, Source, locate


class Settings(NamedTuple):
    """A model's config.json and generation_config.json. As in transformers, the last of a repeated key counts."""

    config: dict[str, Any]
    generation: dict[str, Any]  # empty if there is no such file


@dataclass
class Checkpoint:
    """The arguments of `stream_weights` that decide which tensors there are. The source is looked at on first use."""

    source: Source
    key_filter: Callable[[str], object] | None = None
    variant: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    cache_dir: StrPath | None = None
    token: str | bool | None = None
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        if self.key_filter is not None and not callable(self.key_filter):
            raise TypeError(f"key_filter must be a function of a tensor's name, got {quoted(self.key_filter)}")

    @functools.cached_property
    def place(self) -> Folder:
        hub_options = {"revision": self.revision, "cache_dir": self.cache_dir, "token": self.token}
        return locate(self.source, self.subfolder or "", **hub_options)

    def read_settings(self) -> Settings:
        """Fetches no weights."""
        if not isinstance(self.source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a hub id, got {quoted(self.source)}")
        place = self.place
        if place.named:
            problem = "is a file" if os.path.exists(place.path / place.named[0]) else "does not exist"
            raise CheckpointError(f"{self.source} {problem}: give a hub id, or the folder that holds config.json")
        present = sorted({"config.json", "generation_config.json"}.intersection(place.list_files()))
        if "config.json" not in present:
            raise CheckpointError(f"{place} has no config.json")
        place.fetch(present)
        files = {name: place.parse(name, _json.read_object) for name in present}
        return Settings(files["config.json"], files.get("generation_config.json", {}))

    def find(self, named: list[str] | None = None) -> list[TensorInfo]:
        """Checks every file, and gives the wanted tensors, file by file and in the order of their bytes.

        `named` are the place's files of weights, or its index. By default the source names them, or they are selected.
        """
        place, named = self.place, named or self.place.named
        is_wanted = functools.cache(self.key_filter) if self.key_filter else lambda name: True
        files = named or _selection.select(place.list_files(), self.variant or None, place)
        place.fetch(files)
        if len(files) == 1 and (index := files[0]).endswith(".json"):
            shards = place.parse(index, _selection.read_index)
            if not named and (whole := _selection.replacement_for(index, shards, place)):
                return self.find([whole])
            if isinstance(place, Repository):  # A shard with nothing wanted is not worth downloading to check.
                shards = {file: names for file, names in shards.items() if any(map(is_wanted, names))}
            place.check_has(shards, index)
            place.fetch(shards)
            infos = []
            for file, names in shards.items():
                infos += place.parse(file, functools.partial(self._check_shard, names, index))
        else:
            infos = [info for file in files for info in place.parse(file, self._check_file)]
            _refuse_duplicates(infos)
        place.keep()
        return [info for info in infos if is_wanted(info.name)]

    def _check_shard(self, names: list[str], index: str, path: Path) -> list[TensorInfo]:
        unseen = dict.fromkeys(names, True)
        infos = [info for info in self._check_file(path) if unseen.pop(info.name, False)]
        if unseen:
            raise DamagedFileError(
                f"{path} lacks {count(len(unseen), 'tensor')} that {index} puts there: "
                f"{examples([quoted(name) for name in unseen])}"
            )
        return infos

    def _check_file(self, path: Path) -> list[TensorInfo]:
        shard = examine(path)
        if path.suffix == ".safetensors" or _header.looks_like_safetensors(shard.opening):
            return _header.list_tensors(shard)
        return _pickle.list_tensors(shard, allow_pickle=self.allow_pickle)


def _refuse_duplicates(infos: list[TensorInfo]) -> None:
    files: dict[str, list[str]] = {}
    for info in infos:
        files.setdefault(info.name, []).append(str(info.shard.path))
    if repeats := [f"{quoted(name)} (in {examples(paths)})" for name, paths in files.items() if len(paths) > 1]:
        raise CheckpointError(
            f"{count(len(repeats), 'tensor name')} in more than one file, and no index says which counts: "
            f"{examples(repeats)}. As the source, give a list of files that has each name once"
        )
