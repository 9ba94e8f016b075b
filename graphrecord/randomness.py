"""Random permutations and numbers as pure functions of a key, identical on every machine."""

import hashlib

import numpy as np

from graphrecord.model.arrays import Array

_MAX_TABLE_SIZE = 1 << 16
_FEISTEL_ROUNDS = 6


def derive_key(*parts: int | str) -> int:
    """Hash `parts` to a 64-bit key. Order matters: (seed 0, epoch 1) is not (seed 1, epoch 0)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def hash_counters(counters: Array, key: int | Array) -> Array:
    """Return the output of the SplitMix64 generator, seeded with `key`, at each of `counters`."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


class Permutation:
    """A random permutation of `range(count)` that can be indexed without computing all of it.

    It uses no library random generator, so ranks with different NumPy versions agree.
    """

    def __init__(self, count: int, key: int) -> None:
        self._count, self._key = count, key
        self._table = None
        if count <= _MAX_TABLE_SIZE:
            self._table = hash_counters(np.arange(count, dtype=np.uint64), key).argsort()

    def __getitem__(self, indices: Array) -> Array:
        if self._table is not None:
            return self._table[indices]
        values = self._apply_feistel(indices.astype(np.uint64))
        # Cycle walking: the network permutes a power-of-two range, so reapply it until in range.
        out_of_range = np.flatnonzero(values >= self._count)
        while len(out_of_range):
            values[out_of_range] = self._apply_feistel(values[out_of_range])
            out_of_range = out_of_range[values[out_of_range] >= self._count]
        return values.astype(np.int64)

    def _apply_feistel(self, values: Array) -> Array:
        bit_count = (self._count - 1).bit_length()
        high_bits, low_bits = bit_count // 2, bit_count - bit_count // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for round_index in range(_FEISTEL_ROUNDS):
            high, low = (
                low,
                high ^ hash_counters(low, derive_key(self._key, round_index)) >> (64 - high_bits),
            )
            high_bits, low_bits = low_bits, high_bits
        return high << low_bits | low
