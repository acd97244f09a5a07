"""Which of a folder's files are the checkpoint, going by their names or by an index."""

import functools
import posixpath
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pyops._utils.messages import examples, quoted
from pyops.loader import _json
from pyops.loader._files import CheckpointError, DamagedFileError
from pyops.loader._places import Folder

_MAX_FILES = 100_000
_MAX_NAME_LENGTH = 1024

_FORMATS = ("safetensors", "bin", "pt", "pth")  # best first
_USUAL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")  # transformers' and diffusers', best first
_USUAL_VARIANT = re.compile(r"(fp|bf|int)\d+|(non_)?ema")

_FORMAT = f"(?P<format>{'|'.join(_FORMATS)})"
_WEIGHTS = re.compile(rf"(?P<stem>[^.].*)\.{_FORMAT}")
# Besides model.fp16.safetensors.index.json: model.safetensors.index.fp16.json and model.safetensors.fp16.index.json.
_INDEX = re.compile(rf"(?P<stem>[^.].*)\.{_FORMAT}(?:\.(?P<before>[^.]+))?\.index(?:\.(?P<after>[^.]+))?\.json")
_SHARD_NUMBER = re.compile(r"[-_](\d{1,9})-of-(\d{1,9})(?=\.|$)")
_TRAINER_STATE = re.compile(
    r"((ema|lr|grad|loss|amp)[-_]?)?(training_args|optim(izer)?|scheduler|scaler|(rng|random|trainer)_states?)"
    r"([-_.](\d+|of|rank\d*|states?))*\.\w+(\.index\.json)?"
)
_MODEL_STEM = re.compile(rf"({'|'.join(_USUAL_STEMS)})([-_]\d+)?")
_ADD_ON = re.compile(r"^adapter|(^|[-_])lora([-_]|$)")


class _Candidate(NamedTuple):
    name: str
    stem: str  # without shard number or variant
    format: str
    variant: str | None
    is_index: bool


def is_trainer_state(name: str) -> bool:
    return _TRAINER_STATE.fullmatch(name) is not None


def select(names: Collection[str], variant: str | None, where: object) -> list[str]:
    """The name of the index, alone, if there is one. Otherwise those of the files of weights."""
    candidates = _parse(names, variant)
    leading = _leading(candidates, where)
    for format_ in _FORMATS:
        matching = [each for each in leading if (each.format, each.variant) == (format_, variant)]
        if indexes := [each for each in matching if each.is_index]:
            return [_best_index(indexes, where)]
        if matching:
            if format_ == "safetensors":  # Many things besides weights end in .bin or .pt.
                matching += [each for each in candidates if each.variant == variant and _completes_a_model(each)]
            chosen = sorted({each.name for each in matching})
            if "pytorch_model.bin" in chosen and "model.bin" in chosen:
                chosen.remove("model.bin")  # CTranslate2's
            _check_numbering(chosen, where)
            return chosen

    if leading:
        variants = sorted({repr(each.variant) for each in leading if each.variant})
        wanted = "without a variant" if variant is None else f"of the variant {variant!r}"
        others = f"for `variant`, it has {examples(variants)}" if variants else "it has no variants"
        raise CheckpointError(f"{where} has no weights {wanted}; {others}")
    found = f"it holds {examples(sorted(names))}" if names else "it is empty or absent"
    if folders := sorted(name for name in names if name.endswith("/") and not name.startswith(".")):
        found += f"; for `subfolder`, it has {examples(folders)}"
    raise CheckpointError(f"{where} has no weights in .safetensors, .bin, .pt or .pth files: {found}")


def read_index(path: Path) -> dict[str, list[str]]:
    """The names of the tensors in each file, by the file's normalised path from the index's folder."""
    weight_map = _json.read_object(path, object_pairs_hook=_json.without_repeats).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DamagedFileError(f'{path} has no "weight_map" that gives the file of each tensor')
    normalise = functools.cache(functools.partial(_normalise, index=path))
    names_by_file: dict[str, list[str]] = {}
    for name, file_name in weight_map.items():
        if type(file_name) is not str or len(file_name) > _MAX_NAME_LENGTH:
            raise DamagedFileError(f"{path} gives {quoted(file_name)}, not a file name, for tensor {quoted(name)}")
        names_by_file.setdefault(normalise(file_name), []).append(name)
        if len(names_by_file) > _MAX_FILES:
            raise DamagedFileError(f"{path} names more than the limit of {_MAX_FILES:,} files")
    return dict(sorted(names_by_file.items()))


def replacement_for(index: str, shards: Collection[str], place: Folder) -> str | None:
    """The whole file beside an index whose shards are all gone. Saving over a sharded checkpoint leaves that."""
    if not (parts := _INDEX.fullmatch(index)):
        return None
    whole = ".".join(filter(None, parts.group("stem", "before", "after", "format")))
    if not place.has(whole) or any(map(place.has, shards)):
        return None
    warnings.warn(f"{place}: reading {whole}, as none of the files that {index} names is there", stacklevel=1)
    return whole


def _parse(names: Collection[str], variant: str | None) -> list[_Candidate]:
    openvino = {name.removesuffix(".xml") + ".bin" for name in names if name.endswith(".xml")}
    found = []
    for name in names:
        if name in openvino or is_trainer_state(name):
            continue
        if index := _INDEX.fullmatch(name):
            found.append(_Candidate(name, index["stem"], index["format"], index["before"] or index["after"], True))
        elif weights := _WEIGHTS.fullmatch(name):
            stem = _SHARD_NUMBER.sub("", weights["stem"]).removesuffix(f".{weights['format']}")
            found.append(_Candidate(name, stem, weights["format"], None, False))

    # A last dotted word is a variant in model.fp16, but not in consolidated.00 or llama-3.1-8b.
    stems = {each.stem for each in found}.union(_USUAL_STEMS)
    for position, each in enumerate(found):
        stem, _, word = each.stem.rpartition(".")
        if variant and each.stem.endswith(f".{variant}"):
            found[position] = each._replace(stem=each.stem.removesuffix(f".{variant}"), variant=variant)
        elif stem and not word.isdecimal() and (stem in stems or _USUAL_VARIANT.fullmatch(word)):
            found[position] = each._replace(stem=stem, variant=word)
    return found


def _best_index(indexes: list[_Candidate], where: object) -> str:
    names = sorted(each.name for each in indexes)
    if usual := [(_USUAL_STEMS.index(each.stem), each.name) for each in indexes if each.stem in _USUAL_STEMS]:
        return min(usual)[1]
    if len(names) > 1:
        raise CheckpointError(f"{where} has several indexes, so give the path of one as the source: {examples(names)}")
    return names[0]


def _leading(candidates: list[_Candidate], where: object) -> list[_Candidate]:
    """The files that decide the format, the variant and the index: those with a model's usual name, if any has one."""
    usual = [each for each in candidates if _MODEL_STEM.fullmatch(each.stem)]
    if not any(each.stem in _USUAL_STEMS for each in usual):
        return candidates
    others = [each for each in candidates if _completes_a_model(each)]
    if others and not any(each.format == "safetensors" or each.is_index for each in usual):
        names = examples(sorted(each.name for each in others))
        warnings.warn(f"{where}: reading {names} and not {usual[0].name}, as safetensors is preferred", stacklevel=1)
        return others
    return usual


def _completes_a_model(file: _Candidate) -> bool:
    """Whether a file may be part of a model beside it. Mistral's `consolidated` repeats the model under other names."""
    is_apart = file.stem.startswith("consolidated") or _ADD_ON.search(file.stem)
    return file.format == "safetensors" and not (file.is_index or is_apart)


def _check_numbering(names: list[str], where: object) -> None:
    """With no index, only a name such as model-00001-of-00003 shows that a shard is missing."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for name in names:
        if match := _SHARD_NUMBER.search(name):
            key = name[: match.start(1)], len(match[1]), name[match.end(1) :]
            series.setdefault(key, set()).add(int(match[1]))
    for (prefix, width, suffix), numbers in series.items():
        first = 0 if 0 in numbers else 1
        total = int(suffix.removeprefix("-of-").partition(".")[0])
        for number in range(first, first + total):
            if number not in numbers:
                raise CheckpointError(f"{where} lacks the shard {prefix}{number:0{width}}{suffix}")


def _normalise(file_name: str, index: Path) -> str:
    """Judges the name alone. Links in the folder may lead anywhere, as those of the hub's cache do."""
    path = posixpath.normpath(file_name.replace("\\", "/"))
    if re.match(r"/|\.\.(/|$)|[A-Za-z]:/", path):
        raise CheckpointError(f"{index} names {quoted(file_name)}, which is outside its folder")
    if path == "." or re.search("[\0\ud800-\udfff]", path):
        raise DamagedFileError(f"{index} names {quoted(file_name)}, which is not a file name")
    return path
