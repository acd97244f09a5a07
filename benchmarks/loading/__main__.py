"""Times `pyops.stream_weights` on a seeded checkpoint with gpt-oss-20b's tensors, and prints Markdown tables.

    python -m benchmarks.loading                      # every section, on 13.8 GB
    python -m benchmarks.loading cached --layers 4    # one section, on 2.3 GB

cached    from the page cache, beside safetensors, Run:ai, fastsafetensors and instanttensor
disk      the same, with the files out of the page cache
scaling   time and memory by the number of tensors and of shards, and memory by backend
share     one rank's eighth, by rows and by columns

The exit status is 1 if pyops failed a load.
"""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

import pyops
from benchmarks.loading import layouts
from benchmarks.loading.checkpoint import Checkpoint
from benchmarks.loading.contenders import PACKAGES
from benchmarks.loading.sections import SECTIONS


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.loading", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--device", help="cpu or cuda:N; default: cuda:0 if there is one")
    parser.add_argument(
        "--folder", type=Path, default=tempfile.gettempdir(), help="where to make a temporary one; default: %(default)s"
    )
    parser.add_argument("--layers", type=int, default=layouts.NUM_LAYERS, help="0.57 GB each; default: %(default)s")
    parser.add_argument("--repeats", type=int, default=3, help="loads by each contender; default: %(default)s")
    args = parser.parse_args(argv)

    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    if min(args.layers, args.repeats) < 1:
        parser.error("--layers and --repeats must be positive")
    if not args.folder.is_dir():
        parser.error(f"--folder must be a folder that exists, got {args.folder}")
    needed_bytes = sum(spec.size_bytes for spec in layouts.gpt_oss(args.layers))
    if (free_bytes := shutil.disk_usage(args.folder).free) < needed_bytes:
        parser.error(
            f"{args.layers} layers take {needed_bytes / 1e9:.1f} GB; {args.folder} has {free_bytes / 1e9:.1f} free"
        )
    devices = [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    device = "cuda:0" if args.device == "cuda" else args.device or devices[0]
    if device not in devices:
        parser.error(f"--device must be one of {', '.join(devices)}, got {args.device!r}")
    args.device = torch.device(device)
    return args


def describe_machine(device: torch.device) -> str:
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    facts = [torch.cuda.get_device_name(device)] if device.type == "cuda" else []
    facts += platform.machine(), f"{len(os.sched_getaffinity(0))} cores", f"{memory_gb:.0f} GB of memory"
    facts += f"Linux {platform.release()}", f"Python {platform.python_version()}"
    facts += f"pyops {pyops.__version__}", f"torch {torch.__version__}"
    for package in PACKAGES.values():
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    return ", ".join(facts)


def main(argv: list[str] | None = None) -> int:
    args = parse_args(argv)
    with tempfile.TemporaryDirectory(prefix="pyops-loading-", dir=args.folder) as folder:
        model = Checkpoint(Path(folder), partial(layouts.gpt_oss, args.layers), num_shards=3)
        print(f"{describe_machine(args.device)}.")
        size = f"{model.size_bytes / 1e9:.2f} GB in {len(model.layout())} tensors and {model.num_shards} shards"
        print(f"The model is {size}, loaded to {args.device}. Loads for each row: {args.repeats}.", flush=True)
        model.write()
        sections = [SECTIONS[name] for name in dict.fromkeys(args.sections or SECTIONS)]
        results = [result for section in sections for result in section(model, args.device, args.repeats)]
    return int(any(result.failure and result.contender.is_ours for result in results))


if __name__ == "__main__":
    sys.exit(main())
