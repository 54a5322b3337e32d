"""Setting a share of each sample aside."""

from typing import NamedTuple, TypeVar

from jax import Array

from jmmd import _random
from jmmd._call import Call
from jmmd._checks import check_share
from jmmd._designs.selection import split_rows_off, split_units
from jmmd._devices import Engine
from jmmd._samples.sample import Sample
from jmmd._samples.validate import known_units

_Rows = TypeVar("_Rows", int, Array)
_WHOLE = 10_000  # a fraction is taken in so many parts, to keep to integers


class Holdout(NamedTuple):
    """A share of each sample that is set aside."""

    fraction: float

    def share(self, rows: _Rows) -> _Rows:
        """rows * fraction to the nearest integer, the same for traced and Python rows."""
        parts = round(self.fraction * _WHOLE)
        return rows // _WHOLE * parts + (rows % _WHOLE * parts + _WHOLE // 2 - 1) // _WHOLE

    def parts(
        self, engine: Engine, key: Array, *samples: Sample
    ) -> tuple[list[Sample], list[Sample]]:
        """The samples' first rows, and their last share; or a random share of their units."""
        if samples[0].groups is not None:
            return split_units(engine, _random.fold_in(key, 1), samples, self.share)
        halves = [split_rows_off(engine, sample, self.share) for sample in samples]
        return [rest for rest, _ in halves], [share for _, share in halves]


def holdout(
    call: Call,
    engine: Engine | None,
    fraction: float,
    name: str,
    remedy: str,
    of: Holdout | None = None,
) -> Holdout:
    """A `Holdout` that leaves two rows in either part of each sample, or `of` a share of it."""
    aside = Holdout(check_share(fraction, name, 0.5))
    grouped = any(sample.groups is not None for sample in call.samples)
    noun = ("training " if of else "") + ("unit" if grouped else "row")
    for side, sample, shards in zip("xy", call.samples, call.shard_counts(engine), strict=True):
        rows = shards * known_units(sample)
        if of is not None:
            rows = int(rows * of.fraction) if grouped else of.share(rows)
        # A share of units may be rounded either way.
        taken = rows * aside.fraction if grouped else aside.share(rows)
        if not 2 <= taken <= rows - 2:
            raise ValueError(
                f"{side} has {rows} {noun}(s), too few to split with "
                f"{name}={fraction}: each part needs at least 2. {remedy}"
            )
    return aside
