"""The order of samples, as arithmetic on the position: nothing is stored, so resuming is a seek."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

_ROUNDS = 8


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` goes in the permutation of range(size) that `key` selects.

    A Feistel network permutes the next power of four; repeating it until the result is in range permutes the range.
    """
    half = max(3, ((size - 1).bit_length() + 1) // 2)  # narrower networks favour some orders
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            noise = hashlib.blake2b(f"{key}/{round_}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < size:
            return index


class Blend:
    """Deals positions to sources in exact proportion, by halving the sources and rounding each half's share."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._sums = [Fraction(0)]
        for weight in weights:
            self._sums.append(self._sums[-1] + Fraction(str(weight)))  # so that 0.3 is 3/10

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The source of a position, and how many earlier positions it has had."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            share = (self._sums[middle] - self._sums[low]) / (self._sums[high] - self._sums[low])
            before = round(position * share)
            if round((position + 1) * share) > before:
                position, high = before, middle
            else:
                position, low = position - before, middle
        return low, position
