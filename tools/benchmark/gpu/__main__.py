"""Measures how fast batches reach a GPU, and how busy they keep it."""

import argparse
import platform
import tempfile
from pathlib import Path

import torch

from graphrecord.system.limits import get_usable_core_count

from . import augmented, stored

SECTIONS = {
    "stored": stored.measure_delivery,
    "threads": stored.measure_thread_scaling,
    "augmented": augmented.measure_batches,
    "training": augmented.measure_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--real", type=Path, help="a directory with structures/ and training/")
    parser.add_argument("--data", type=Path, help="a directory that keeps the written datasets")
    parser.add_argument("--passes", type=int, default=5, help="timed epochs of each contender")
    parser.add_argument("--scale", type=int, default=8, help="multiplies each dataset's size")
    options = parser.parse_args()
    print(
        f"{torch.cuda.get_device_name()}, {get_usable_core_count()} cores, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.data = options.data or Path(temporary_directory)
        for name in options.sections or SECTIONS:
            SECTIONS[name](options)


if __name__ == "__main__":
    main()
