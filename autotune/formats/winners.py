"""Choosing the winners that an export writes, each for a *place*: one shape, or a range of sizes."""

from collections.abc import Iterator, Mapping
from typing import Any

from autotune.core.shapes import ShapeRange
from autotune.core.text import labels_text, time_text
from autotune.errors import InputError
from autotune.records import Config, Origin, Shape
from autotune.serve.catalogue import BestConfig, Catalogue
from autotune.serve.staleness import is_stale
from autotune.serve.winners import pieces

LARGEST_SIZE = 2**62
Place = Shape | ShapeRange
Winners = Mapping[Place, BestConfig]


def winners_in(catalogue: Catalogue) -> dict[Place, BestConfig]:
    """The winners of shapes, then of disjoint ranges. A range is cut where its config is known to be wrong."""
    catalogue.failures.everywhere(variant="")  # reads them all in one query, in place of one for each shape
    found: dict[Place, BestConfig] = dict(catalogue.exact_winners().items())
    for span, winner in pieces(winner for winner in catalogue.ranges if winner.throughout):
        wrong = wrong_sizes(catalogue, winner.series.variant, winner.config, span)
        best = BestConfig.of(winner, winner.config, span.top, catalogue.device, is_stale(winner, catalogue.task))
        for before, after in zip([span.low - 1, *wrong], [*wrong, span.high + 1], strict=True):
            if before + 1 < after:
                found[span.between(before + 1, after - 1)] = best
    return found


def wrong_sizes(catalogue: Catalogue, variant: str, config: Config, span: ShapeRange) -> list[int]:
    """The sizes of `span` at which a config is known to have failed, in order."""
    known = catalogue.task and catalogue.task.find_variant(variant)
    space = known.space_for(catalogue.device) if known else None

    def has_failed(shape: Shape) -> bool:
        fitted = space.fit(config, shape) if space else config
        return fitted is not None and bool(catalogue.failures.why(variant, fitted, shape, space=space))

    suspects = (shape for shape in catalogue.failures.everywhere(variant) if shape in span)
    return sorted(shape[span.dim] for shape in suspects if has_failed(shape))


def nothing_to_export(catalogue: Catalogue, which: str = "such winner") -> InputError:
    missing = f"the store has no {which} of task {catalogue.name} on {catalogue.device.key} to export."
    return InputError(" ".join([missing, *catalogue.passed_over]))


def top_of(place: Place) -> Shape:
    """The shape itself, or the largest shape of a range."""
    return place.top if isinstance(place, ShapeRange) else place


def parts_of(place: Place) -> dict[str, Any]:
    """The value of each dim. For the dim that a range runs along, that is text such as `17..64`."""
    return {**place.top, place.dim: f"{place.low}..{place.high}"} if isinstance(place, ShapeRange) else dict(place)


def is_imported(best: BestConfig) -> bool:
    return best.origin == Origin.IMPORTED


def row_comment(best: BestConfig) -> str:
    labels = labels_text(shipped=best.shipped, imported=is_imported(best), stale=best.stale, lossy=best.lossy)
    return ", ".join(filter(None, [f"{time_text(best.time_us)} {best.timing}" if best.time_us else "", labels]))


class WinnersBySize:
    """The winners of the shapes that differ only in one dim, for a file that is keyed by that dim's size.

    tuned, imported: by size, the winners that were measured and those that came from files.
    """

    def __init__(self, winners: Winners, shape: Shape, dim: str) -> None:
        self._shape, self._dim = shape, dim
        self.tuned: dict[int, BestConfig] = {}
        self.imported: dict[int, BestConfig] = {}
        self.ranges: list[tuple[int, int, BestConfig]] = []  # low, high and the config, in order
        for place, best in sorted(winners.items(), key=lambda item: top_of(item[0]).order):
            if isinstance(place, Shape):
                (self.imported if is_imported(best) else self.tuned)[place[dim]] = best
            else:
                self.ranges.append((place.low, place.high, best))

    def at(self, size: int) -> Shape:
        return Shape({**self._shape, self._dim: size})

    def between(self, low: int, high: int) -> ShapeRange:
        return ShapeRange(self.at(high), self._dim, low)

    @property
    def every_size(self) -> ShapeRange:
        return self.between(1, LARGEST_SIZE)

    def in_range(self, low: int, high: int) -> BestConfig | None:
        """The config of the last range that holds one of these sizes."""
        return next((best for start, end, best in reversed(self.ranges) if start <= high and low <= end), None)

    @property
    def every_winner(self) -> list[BestConfig]:
        return [*self.tuned.values(), *self.imported.values(), *(best for _, _, best in self.ranges)]

    @property
    def is_all_imported(self) -> bool:
        return all(map(is_imported, self.every_winner))


def by_size(winners: Winners, dim: str, warnings: list[str]) -> Iterator[WinnersBySize]:
    """Group winners by all their dims but `dim`. A range along another dim is left out, with a warning."""
    groups: dict[Shape, dict[Place, BestConfig]] = {}
    for place, best in winners.items():
        if isinstance(place, ShapeRange) and place.dim != dim:
            warnings.append(f"Can't express the range {place}: these files are keyed by {dim}, not by {place.dim}.")
        elif type(top_of(place)[dim]) is int:
            groups.setdefault(Shape({**top_of(place), dim: 1}), {})[place] = best
    return (WinnersBySize(group, shape, dim) for shape, group in groups.items())
