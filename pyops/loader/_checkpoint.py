"""From a source to the list of its tensors, with every file checked."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from pyops._utils import hub
from pyops.loader import _header, _pickle, _selection
from pyops.loader._errors import CheckpointError, DamagedFileError, count, examples, quoted
from pyops.loader._files import Entry, StrPath, open_file, opening_of
from pyops.loader._index import read_index
from pyops.loader._places import Folder, Repository

Source = StrPath | Iterable[StrPath]

_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".json")


@dataclass(frozen=True, kw_only=True)
class Search:
    """The options of `stream_weights` that decide which tensors there are."""

    key_filter: Callable[[str], object] | None = None
    variant: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    cache_dir: StrPath | None = None
    token: str | bool | None = None
    allow_pickle: bool = False

    def find(self, source: Source) -> list[Entry]:
        """The wanted tensors, file by file and in the order of their bytes."""
        if self.key_filter is not None and not callable(self.key_filter):
            raise TypeError(f"key_filter must be a function of a tensor's name, got {quoted(self.key_filter)}")
        return self.find_in(*self._locate(source))

    def place_of(self, source: StrPath) -> Folder:
        """The folder or repository of a model, for a caller that reads its config before `find_in`."""
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a hub id, got {quoted(source)}")
        place, names = self._locate(source)
        if names:
            problem = "is a file" if os.path.exists(_absolute(source)) else "does not exist"
            raise CheckpointError(f"{source} {problem}: give a hub id, or the folder that holds config.json")
        return place

    def find_in(self, place: Folder, names: list[str] | None = None) -> list[Entry]:
        """`names` are the files of weights, or an index. By default they are chosen from the place's."""
        is_wanted = functools.cache(self.key_filter) if self.key_filter else lambda name: True
        files = names or _selection.select(place.list_files(), self.variant or None, place)
        if len(files) == 1 and (index := files[0]).endswith(".json"):
            place.fetch([index])
            names_by_file = place.parse(index, read_index)
            if not names and (whole := _selection.replacement_for(index, names_by_file, place)):
                return self.find_in(place, [whole])
            entries = self._read_indexed(place, index, names_by_file, is_wanted)
        else:
            place.fetch(files)
            entries = [entry for file in files for entry in place.parse(file, self._read_entries)]
            _refuse_duplicates(entries)
        place.keep()
        return [entry for entry in entries if is_wanted(entry.name)]

    def _locate(self, source: Source) -> tuple[Folder, list[str] | None]:
        """The place, and the files in it that the source names, if it names any."""
        if not isinstance(source, str | os.PathLike):
            if isinstance(source, bytes) or not isinstance(source, Iterable):
                raise TypeError(f"source must be a folder, a file, a list of files or a hub id, got {quoted(source)}")
            paths = [_absolute(file) for file in source]
            if not paths:
                raise CheckpointError("the list of files is empty")
            if len(paths) > 1:
                if index := next((path for path in paths if path.suffix == ".json"), None):
                    raise CheckpointError(f"{index} is not a file of weights: give an index alone, or leave it out")
                return Folder(Path("/")), [str(path) for path in paths]
            return Folder(paths[0].parent), [paths[0].name]

        path = _absolute(source)
        if source and os.path.isdir(path):
            place = Folder(path / (self.subfolder or ""))
            if not os.path.isdir(place.path):
                raise CheckpointError(f"{path} has no subfolder {self.subfolder!r}")
        elif source and (os.path.lexists(path) or path.suffix in _FILE_SUFFIXES or not isinstance(source, str)):
            return Folder(path.parent), [path.name]
        elif isinstance(source, str) and hub.is_repository_id(source):
            place = Repository(
                source,
                subfolder=self.subfolder or "",
                revision=self.revision,
                cache_dir=self.cache_dir,
                token=self.token,
            )
        else:
            raise CheckpointError(f"{source!r} is not an existing file or folder, nor a hub id such as owner/name")
        return place, None

    def _read_indexed(
        self, place: Folder, index: str, names_by_file: dict[str, list[str]], is_wanted: Callable[[str], object]
    ) -> list[Entry]:
        if isinstance(place, Repository):  # A shard with nothing wanted is not worth downloading to check.
            names_by_file = {file: names for file, names in names_by_file.items() if any(map(is_wanted, names))}
        place.check_has(names_by_file, index)
        place.fetch(names_by_file)

        entries = []
        for file, names in names_by_file.items():
            entries += place.parse(file, functools.partial(self._read_named, names, index))
        return entries

    def _read_named(self, names: list[str], index: str, path: Path) -> list[Entry]:
        unseen = dict.fromkeys(names, True)
        entries = [entry for entry in self._read_entries(path) if unseen.pop(entry.name, False)]
        if unseen:
            raise DamagedFileError(
                f"{path} lacks {count(len(unseen), 'tensor')} that {index} puts there: "
                f"{examples([quoted(name) for name in unseen])}"
            )
        return entries

    def _read_entries(self, path: Path) -> list[Entry]:
        if path.suffix != ".safetensors":
            with open_file(path) as (file, _):
                is_pickle = not _header.looks_like_safetensors(opening_of(file))
            if is_pickle:
                return _pickle.read_entries(path, allow_pickle=self.allow_pickle)
        return _header.read_entries(path)


def _absolute(path: StrPath) -> Path:
    """Files are opened long after they are named, perhaps from another working directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"source must list paths of files, got {quoted(path)}")
    return Path(os.path.expanduser(path)).absolute()


def _refuse_duplicates(entries: list[Entry]) -> None:
    first: dict[str, Entry] = {}
    files: dict[str, list[str]] = {}
    for entry in entries:
        if (earlier := first.setdefault(entry.name, entry)) is not entry:
            files.setdefault(entry.name, [str(earlier.shard.path)]).append(str(entry.shard.path))
    if files:
        shown = examples([f"{quoted(name)} (in {examples(paths)})" for name, paths in files.items()])
        raise CheckpointError(
            f"{count(len(files), 'tensor name')} in more than one file, and no index says which counts: {shown}. "
            "As the source, give a list of files that has each name once"
        )
