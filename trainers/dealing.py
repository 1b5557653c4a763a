"""Which of a step's samples share a micro-batch, and which rank gets it. A step lasts as long as its fullest rank."""

import heapq
from collections.abc import Sequence


def deal(lengths: Sequence[int], ranks: int, micro_batch: int, pack: bool) -> list[list[list[int]]]:
    """For each rank, its micro-batches, each as indices into `lengths`."""
    if pack:
        batches = even_groups(lengths, len(lengths) // micro_batch)
        tokens = [sum(lengths[index] for index in batch) for batch in batches]
    else:  # samples of like length need the least padding
        order = _largest_first(lengths)
        batches = [order[start : start + micro_batch] for start in range(0, len(order), micro_batch)]
        tokens = [lengths[batch[0]] for batch in batches]
    return [[batches[index] for index in hand] for hand in even_groups(tokens, ranks)]


def even_groups(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Equally many indices in each. The largest size that is left goes to the lightest group that has room."""
    groups: list[list[int]] = [[] for _ in range(count)]
    roomy = [(0, number) for number in range(count)]
    for index in _largest_first(sizes):
        load, number = heapq.heappop(roomy)
        groups[number].append(index)
        if len(groups[number]) * count < len(sizes):
            heapq.heappush(roomy, (load + sizes[index], number))
    return groups


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda index: -sizes[index])
