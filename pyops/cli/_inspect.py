"""`pyops inspect`: a checkpoint's files and tensors, or what is wrong with it."""

import argparse
import itertools
import re
from collections.abc import Sequence

from pyops.cli._errors import CommandError, printable
from pyops.loader import CheckpointError
from pyops.loader._checkpoint import Search
from pyops.loader._checksum import checksum_in_order
from pyops.loader._errors import count
from pyops.loader._files import Entry
from pyops.loader._stream import Reading


def _size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


def _summary(entries: Sequence[Entry]) -> str:
    return f"{count(len(entries), 'tensor')}, {_size(sum(entry.size_bytes for entry in entries))}"


def _list(entries: Sequence[Entry]) -> None:
    num_files = 0
    for shard, group in itertools.groupby(entries, lambda entry: entry.shard):
        its_entries = list(group)
        num_files += 1
        print(f"{printable(str(shard.path))}: {_summary(its_entries)}")
        rows = [
            (
                printable(each.name),
                str(each.dtype).removeprefix("torch."),
                str(list(each.shape)),
                _size(each.size_bytes),
            )
            for each in its_entries
        ]
        widths = [min(max(map(len, column)), 100) for column in zip(*rows, strict=True)]
        for name, dtype, shape, size in rows:
            print(f"  {name:<{widths[0]}}  {dtype:<{widths[1]}}  {shape:<{widths[2]}}  {size:>{widths[3]}}")
    total_bytes = sum(entry.size_bytes for entry in entries)
    print(f"{count(num_files, 'file')}, {_summary(entries)} ({count(total_bytes, 'byte')})")


def run(args: argparse.Namespace) -> None:
    search = Search(
        variant=args.variant,
        subfolder=args.subfolder,
        revision=args.revision,
        cache_dir=args.cache_dir,
        allow_pickle=args.allow_pickle,
    )
    try:
        entries = search.find(args.source[0] if len(args.source) == 1 else args.source)
        _list(entries)
        if args.checksum:
            reading = Reading()
            parts = reading.plan(sorted(entries, key=lambda entry: entry.name))
            print(f"SHA-256 {checksum_in_order(reading.stream(parts))}")
    except BrokenPipeError:
        raise
    except (CheckpointError, OSError, ImportError) as error:
        message = re.sub("`(variant|subfolder)`", r"--\1", str(error)).replace("allow_pickle=True", "--allow-pickle")
        raise CommandError(printable(message)) from error
