"""Finding the tuned shapes that are nearest to another, without a look at the rest. Standard library only."""

import heapq
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

from autotune.core.shapes import serving_distance
from autotune.records import Shape

_SIZE = re.compile(r"=([1-9][0-9]*)(?![^, ])")  # in a shape's key, a positive integer
_MOST_IN_A_LEAF = 4


class _Box:
    """A node of a k-d tree: shapes that differ only in the sizes of `dims`. It is split when a search first enters."""

    def __init__(self, model: Shape, dims: Sequence[str], points: list[tuple[int, ...]]) -> None:
        self._model, self._dims, self._points = model, dims, points
        columns = (list(map(itemgetter(place), points)) for place in range(len(dims)))
        self._bounds = [(min(sizes), max(sizes)) for sizes in columns]

    def least_distance(self, asked: Shape) -> float:
        nearest = dict(self._model)
        for dim, (low, high) in zip(self._dims, self._bounds, strict=True):
            if type(size := asked[dim]) is int:
                nearest[dim] = min(max(size, low), high)
            elif type(size) is float:  # no bound is known, since 9.0 is nearer to 10 than to 9
                nearest[dim] = size
        return serving_distance(asked, Shape(nearest))

    @cached_property
    def contents(self) -> "list[_Box] | list[Shape]":
        points = self._points
        if len(points) <= _MOST_IN_A_LEAF:
            return [Shape(self._model | dict(zip(self._dims, point, strict=True))) for point in points]
        widths = [high / low for low, high in self._bounds]
        points.sort(key=itemgetter(widths.index(max(widths))))
        return [
            _Box(self._model, self._dims, half) for half in (points[: len(points) // 2], points[len(points) // 2 :])
        ]


class ShapeIndex:
    """Of these keys, the shapes that have these dims."""

    def __init__(self, keys: Collection[str], dims: Sequence[str]) -> None:
        self._keys, self._dims = keys, tuple(dims)

    @cached_property
    def shapes(self) -> list[Shape]:
        return [shape for shape in map(Shape.from_key, self._keys) if tuple(shape) == self._dims]

    @cached_property
    def _roots(self) -> list[_Box]:
        """One for each combination of words, flags and other values that are no sizes."""
        alike: dict[str, list[str]] = {}
        for key, text in zip(self._keys, _SIZE.sub("=1", " ".join(self._keys)).split(" "), strict=False):
            alike.setdefault(text, []).append(key)
        roots = []
        for text, keys in alike.items():
            if tuple(model := Shape.from_key(text)) == self._dims:
                dims = [dim for dim, value in model.items() if type(value) is int and value == 1]
                sizes = map(int, _SIZE.findall(" ".join(keys)))
                roots.append(_Box(model, dims, list(zip(*[sizes] * len(dims), strict=True)) or [()]))
        return roots

    def by_nearness(self, asked: Shape) -> Iterator[tuple[float, Shape]]:
        """The shapes at a finite `serving_distance`, each with it. Of those equally near, the smaller comes first."""
        queue: list[tuple[float, Any, int, _Box | Shape]] = []
        numbers = itertools.count()

        def add(found: Sequence[_Box | Shape]) -> None:
            for each in found:  # a box has no order, so it is opened before a shape that is as near is given
                if isinstance(each, _Box):
                    heapq.heappush(queue, (each.least_distance(asked), (), next(numbers), each))
                else:
                    heapq.heappush(queue, (serving_distance(asked, each), each.order, next(numbers), each))

        add(self._roots if asked.keys() == set(self._dims) else ())
        while queue and queue[0][0] < math.inf:
            distance, _, _, nearest = heapq.heappop(queue)
            if isinstance(nearest, _Box):
                add(nearest.contents)
            else:
                yield distance, nearest
