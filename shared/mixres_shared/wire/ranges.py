"""Sets of batch numbers, written as edges: the first number of each run, and the first number after it.

>>> edges_of([0, 1, 2, 7])
[0, 3, 7, 8]
>>> difference([0, 3, 7, 8], [0, 2])
[2, 3, 7, 8]
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import AfterValidator, Field


def _check(edges: list[int]) -> list[int]:
    if len(edges) % 2 or any(first >= second for first, second in itertools.pairwise(edges)):
        raise ValueError("edges must come in pairs, and rise")
    return edges


Edges = Annotated[list[Annotated[int, Field(ge=0, le=2**63)]], AfterValidator(_check)]
"""A field of a message that holds a set of numbers."""


def edges_of(numbers: Iterable[int]) -> list[int]:
    """Return the edges of a set of numbers."""
    members = set(numbers)
    return sorted(members ^ {number + 1 for number in members})


def contains(edges: Sequence[int], number: int) -> bool:
    """Return whether a number is in the set."""
    return bisect.bisect_right(edges, number) % 2 == 1


def count(edges: Sequence[int]) -> int:
    """Return how many numbers the set has."""
    return sum(edges[1::2]) - sum(edges[::2])


def difference(edges: Sequence[int], others: Sequence[int]) -> list[int]:
    """Return the edges of the numbers that are in the first set and not in the second."""
    result: list[int] = []
    for edge in sorted({*edges, *others}):
        if (contains(edges, edge) and not contains(others, edge)) != len(result) % 2:
            result.append(edge)
    return result
