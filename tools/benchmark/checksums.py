"""CRC-32C throughput of fastcrc (used by graphrecord) and crcmod (by the reference reader)."""

import statistics
from collections.abc import Callable, Iterator

import crcmod.predefined
import numpy as np
from fastcrc import crc32

from .timing import Timer

BLOCK_BYTES = 1 << 20  # fits in the CPU cache, like a record that was just read


def measure_checksum_rates(timer: Timer) -> dict[str, float]:
    """Return each library's median bytes per second."""
    block = np.random.default_rng(0).bytes(BLOCK_BYTES)

    def checksum_forever(crc: Callable[[bytes], int]) -> Iterator[int]:
        while True:
            crc(block)
            yield len(block)

    libraries = {
        "fastcrc": crc32.iscsi,
        "crcmod": crcmod.predefined.mkCrcFun("crc-32c"),
    }
    return {
        name: statistics.median(timer.measure_rates(checksum_forever(crc)))
        for name, crc in libraries.items()
    }
