"""Built-in kernels as data, which tiles and native code both read."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._formulas import distances
from jmmd._pytree import STATIC, Frozen

# With r = |x - y| / scale, each is a function of r², but for "laplace", which has the L1 distance,
# "polynomial", which has scale x·y, and "constant". `native/profiles.h` lists them in this order.
PROFILES = (
    "gaussian",
    "laplace",
    "matern1",  # nu = 1/2, and so on
    "matern3",
    "matern5",
    "rational",
    "inverse_root",
    "energy",
    "polynomial",  # without its constant, offset^degree
    "constant",
)
_NOT_RADIAL = ("energy", "polynomial", "constant")

Parameter = Any  # a float, an array, or None where a field of `Term` says so


class Term(Frozen):
    """weight (profile - level). The level is a typical value, and has no gradient."""

    profile: str = dataclasses.field(metadata=STATIC)
    scale: Parameter = 1.0  # one, or one per feature. None is 1 / features, for a polynomial
    shape: Parameter = 0.0  # alpha, or a polynomial's offset
    degree: int = dataclasses.field(default=1, metadata=STATIC)
    weight: Parameter = None  # None is 1
    level: Parameter = None  # None until `with_levels` has seen the rows

    @property
    def is_radial(self) -> bool:
        """Whether it has a bandwidth, and falls from 1 at a distance of 0."""
        return self.profile not in _NOT_RADIAL

    @property
    def metric(self) -> Callable[..., Array]:
        """The function of `distances` that a radial term's profile takes."""
        special = {"laplace": distances.l1, "matern1": distances.exact_squared_l2}
        return special.get(self.profile, distances.squared_l2)

    @property
    def power(self) -> int:
        """The power of the distance that `metric` gives."""
        return 1 if self.profile == "laplace" else 2

    @property
    def shares_distances(self) -> bool:
        """Whether it is radial with one bandwidth, so that one tile of distances serves many."""
        return self.is_radial and not np.ndim(self.scale)

    def takes_products(self, columns: int) -> bool:
        """Whether its distances come from a matmul, where the rows lie near the origin."""
        smooth = self.is_radial and self.metric is distances.squared_l2
        return smooth and columns > distances.FEW_FEATURES

    def weighted(self, value: Parameter) -> Parameter:
        return value if self.weight is None else self.weight * value

    def for_columns(self, columns: int) -> Self:
        return self._replace(scale=1 / columns) if self.scale is None else self


class Formula(NamedTuple):
    """A sum of terms, on the rows or on what `embed` makes of them."""

    embed: Partial | None
    terms: list[Term]


def grouped(terms: Sequence[Term]) -> list[list[Term]]:
    """The terms in groups that each take one distance."""
    groups: dict[Hashable, list[Term]] = {}
    for place, term in enumerate(terms):
        groups.setdefault(term.metric if term.shares_distances else place, []).append(term)
    return list(groups.values())
