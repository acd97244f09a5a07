"""`pyops inspect`: a checkpoint's files and tensors, or what is wrong with it."""

import argparse
import itertools
import re
from collections.abc import Sequence

from pyops._utils.messages import count
from pyops.cli._errors import CommandError, printable
from pyops.loader import Checkpoint, CheckpointError, Streamer, TensorInfo, checksum_in_order


def _size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


def _summary(infos: Sequence[TensorInfo]) -> str:
    return f"{count(len(infos), 'tensor')}, {_size(sum(info.size_bytes for info in infos))}"


def _row(info: TensorInfo) -> tuple[str, ...]:
    return printable(info.name), str(info.dtype).removeprefix("torch."), str(list(info.shape)), _size(info.size_bytes)


def _list(infos: Sequence[TensorInfo]) -> None:
    files = [list(group) for _, group in itertools.groupby(infos, lambda info: info.shard)]
    for its_infos in files:
        print(f"{printable(str(its_infos[0].shard.path))}: {_summary(its_infos)}")
        rows = [_row(info) for info in its_infos]
        widths = [min(max(map(len, column)), 100) for column in zip(*rows, strict=True)]
        for name, dtype, shape, size in rows:
            print(f"  {name:<{widths[0]}}  {dtype:<{widths[1]}}  {shape:<{widths[2]}}  {size:>{widths[3]}}")
    total_bytes = sum(info.size_bytes for info in infos)
    print(f"{count(len(files), 'file')}, {_summary(infos)} ({count(total_bytes, 'byte')})")


def run(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint(
        args.source[0] if len(args.source) == 1 else args.source,
        variant=args.variant,
        subfolder=args.subfolder,
        revision=args.revision,
        cache_dir=args.cache_dir,
        allow_pickle=args.allow_pickle,
    )
    try:
        infos = checkpoint.find()
        _list(infos)
        if args.checksum:
            streamer = Streamer()
            parts = streamer.plan(sorted(infos, key=lambda info: info.name))
            print(f"SHA-256 {checksum_in_order(streamer.stream(parts))}")
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError, ImportError) as error:
        message = re.sub("`(variant|subfolder)`", r"--\1", str(error)).replace("allow_pickle=True", "--allow-pickle")
        raise CommandError(printable(message)) from error
