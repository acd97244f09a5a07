"""Which of a folder's files are the checkpoint, going by their names."""

import re
from collections.abc import Collection
from typing import NamedTuple

from pyops.loader._errors import CheckpointError, examples

_FORMATS = ("safetensors", "bin", "pt", "pth")  # best first
_USUAL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model")  # transformers' and diffusers', best first
_USUAL_VARIANT = re.compile(r"(fp|bf|int)\d+|(non_)?ema")

_FORMAT = f"(?P<format>{'|'.join(_FORMATS)})"
_WEIGHTS = re.compile(rf"(?P<stem>[^.].*)\.{_FORMAT}")
# Besides model.fp16.safetensors.index.json: model.safetensors.index.fp16.json and model.safetensors.fp16.index.json.
_INDEX = re.compile(rf"(?P<stem>[^.].*)\.{_FORMAT}(?:\.(?P<before>[^.]+))?\.index(?:\.(?P<after>[^.]+))?\.json")
_SHARD_NUMBER = re.compile(r"[-_](\d{1,9})-of-(\d{1,9})(?=\.|$)")
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state)([-_]\d+(-of-\d+)?)?\.\w+(\.index\.json)?"
)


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
    candidates = _parse(names)
    if any(each.stem in _USUAL_STEMS for each in candidates):
        candidates = [each for each in candidates if not _is_beside_the_model(each)]
    for format_ in _FORMATS:
        matching = [each for each in candidates if each.format == format_ and each.variant == variant]
        if indexes := [each for each in matching if each.is_index]:
            return [_best_index(indexes, where)]
        if matching:
            chosen = sorted(each.name for each in _without_other_copies(matching))
            _check_numbering(chosen, where)
            return chosen

    variants = sorted({repr(each.variant) for each in candidates})
    if variants:
        wanted = "without a variant" if variant is None else f"of the variant {variant!r}"
        raise CheckpointError(f"{where} has no weights {wanted}; for `variant`, it has {examples(variants)}")
    found = f"it holds {examples(sorted(names))}" if names else "it is empty"
    if folders := sorted(name for name in names if name.endswith("/") and not name.startswith(".")):
        found += f"; for `subfolder`, it has {examples(folders)}"
    raise CheckpointError(f"{where} has no weights in .safetensors, .bin, .pt or .pth files: {found}")


def _parse(names: Collection[str]) -> list[_Candidate]:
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
        if stem and not word.isdecimal() and (stem in stems or _USUAL_VARIANT.fullmatch(word)):
            found[position] = each._replace(stem=stem, variant=word)
    return found


def _best_index(indexes: list[_Candidate], where: object) -> str:
    names = sorted(each.name for each in indexes)
    if usual := [(_USUAL_STEMS.index(each.stem), each.name) for each in indexes if each.stem in _USUAL_STEMS]:
        return min(usual)[1]
    if len(names) > 1:
        raise CheckpointError(f"{where} has several indexes, so give the path of one as the source: {examples(names)}")
    return names[0]


def _is_beside_the_model(file: _Candidate) -> bool:
    """Whether a file is no part of a model that has a usual name. Many things besides weights end in .bin or .pt."""
    if file.stem in _USUAL_STEMS:
        return False
    return file.stem.startswith("adapter") or not (file.format == "safetensors" or file.is_index)


def _without_other_copies(files: list[_Candidate]) -> list[_Candidate]:
    """Mistral's `consolidated` files repeat the model under other names, and so does CTranslate2's model.bin."""
    stems = {each.stem for each in files}
    if "model" in stems:
        files = [each for each in files if not each.stem.startswith("consolidated")]
    if "pytorch_model" in stems:
        files = [each for each in files if each.name != "model.bin"]
    return files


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
