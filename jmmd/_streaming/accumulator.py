"""The unbiased estimate and its error bar, from batches."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import jax_settings, to_host, tracing, xp
from jmmd._call import Call
from jmmd._checks import check_count, check_fits
from jmmd._designs.selection import capacity as room_in
from jmmd._designs.selection import count, take
from jmmd._devices import Engine
from jmmd._engine.choose import frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.projection import features_of
from jmmd._estimators.variance import Estimate, mmd2_with_stderr
from jmmd._formulas.interface import check_is_kernel
from jmmd._formulas.mapped import for_rows
from jmmd._formulas.plans import PROBE_ROWS, Frame
from jmmd._kernels.base import Kernel
from jmmd._numerics import cast, choose
from jmmd._pytree import STATIC, Frozen, default_float
from jmmd._samples.precision import shared_centre
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Names
from jmmd._streaming.batches import agreed, checked, from_origin, in_two
from jmmd._streaming.summaries import FeatureMoments, KeptRows, Powers, estimate_from, moments_of


class Accumulator(Frozen):
    """`mmd2_with_stderr` of rows that arrive in batches. Any way of cutting them gives the same.

        U = |μ_x - μ_y|² - tr cov(x) / (m - 1) - tr cov(y) / (n - 1),  for finite features

    It is a pytree whose methods return a new one, so it can be carried through `jax.lax.scan`.

    Args:
        kernel: With `Linear`, `random_features` or `nystrom`, memory is constant: the square of
            the number of features. Any other kernel keeps the rows.
        dim: The number of features in a row, or a row's shape for a `Deep` kernel.
        capacity: The most rows a side, for a kernel that keeps them. Past it, concrete input is
            refused and traced input gives NaN.

    Examples:
        >>> total = jmmd.Accumulator(jmmd.RBF(1.0), dim=1, capacity=8)
        >>> total = total.update([0, 1], [1]).update([2], [2, 4])
        >>> print(f"{total.estimate().value:.4f}")
        -0.2110

    References:
        Chan, Golub and LeVeque (1983), Algorithms for Computing the Sample Variance.
    """

    kernel: Any
    capacity: int | None = dataclasses.field(metadata=STATIC)
    _origin: Any  # that rows are measured from, see `in_two`
    _probe: Any  # typical rows of the first batch, which fix the features
    _x: Any
    _y: Any
    _columns: Names = dataclasses.field(default=None, metadata=STATIC)

    def __init__(self, kernel: Kernel, *, dim: Any, capacity: int | None = None) -> None:
        shape = tuple(check_count(n, "dim", 1) for n in (dim if isinstance(dim, tuple) else [dim]))
        for_rows(check_is_kernel(kernel), None, 1 + len(shape))._check_rows(shape)
        dtype = default_float()
        self.kernel, self._origin = kernel, np.zeros((2, *shape), dtype)
        self._probe = np.zeros((PROBE_ROWS, *shape), dtype)
        self.capacity = None if capacity is None else check_count(capacity, "capacity", 2)
        empty: Any
        if kernel._has_features():
            (width,) = jax.eval_shape(
                lambda probe: _features(kernel, probe).origin, self._probe
            ).shape
            check_fits(16.0 * width**2, f"Moments of {width} features", "Use fewer")
            zeros = (np.zeros((width,) * axes, dtype) for axes in (2, 1, 0))
            empty = FeatureMoments.of(
                np.zeros((), dtype), np.zeros(width, dtype), Powers._make(zeros)
            )
        elif self.capacity is None:
            raise ValueError(
                f"{type(kernel).__name__} needs every row, so give capacity=the most rows a side. "
                "For constant memory, use a kernel from random_features or nystrom."
            )
        else:
            check_fits(8.0 * self.capacity * math.prod(shape), "The rows", "Lower capacity")
            empty = KeptRows(np.zeros((), np.int32), np.zeros((self.capacity, *shape), dtype))
        self._x, self._y, self._columns = empty, empty, None

    def update(
        self, x: SampleLike = None, y: SampleLike = None, *, engine: Engine | None = None
    ) -> Self:
        """With more rows of either sample, or of both. A traced batch may be wholly masked."""
        given = {name: batch for name, batch in (("x", x), ("y", y)) if batch is not None}
        if not given:
            raise ValueError("update got no rows. Give x, y or both.")
        total, columns = self._here(), self._columns
        for name, batch in given.items():
            sample = checked(name, batch, self._probe.shape[1:])
            columns = agreed(name, sample._columns, columns)
            total = total._with(name, sample, engine)
        return total._named(columns)

    @jax_settings()
    def merge(self, other: Self) -> Self:
        """With the rows of another accumulator for the same kernel too."""
        if not isinstance(other, Accumulator) or self._form != other._form:
            raise ValueError("To merge, both must be accumulators of one kernel, dim and capacity.")
        columns = agreed("The other accumulator", other._columns, self._columns)
        ours, theirs = self._here(), other._here()
        kernels = (
            jax.tree.leaves(cast(total.kernel, self._probe.dtype)) for total in (ours, theirs)
        )
        same = xp.all(xp.array([xp.all(a == b) for a, b in zip(*kernels, strict=True)]))
        if not tracing() and not same:
            raise ValueError(
                "The kernels' parameters differ. Make both accumulators from one kernel."
            )
        place = choose(ours._started, (ours._origin, ours._probe), (theirs._origin, theirs._probe))
        ours = ours._replace(_origin=place[0], _probe=place[1])
        step = xp.sum(theirs._origin - ours._origin, axis=0) * xp.where(same, 1, np.nan).astype(
            place[0].dtype
        )
        if isinstance(theirs._x, KeptRows):
            sides = [side._replace(rows=side.rows + step) for side in (theirs._x, theirs._y)]
        else:
            kernel, frames = cast(ours._kernel, step.dtype), (theirs._probe + step, ours._probe)
            turn = kernel._turn(*map(Frame, frames))
            shift = turn(_features(kernel, frames[0]).origin) - _features(kernel, frames[1]).origin
            sides = [side.turned(turn, shift) for side in (theirs._x, theirs._y)]
        return ours._joined("x", sides[0])._joined("y", sides[1])._here()._named(columns)

    def estimate(self, *, engine: Engine | None = None) -> Estimate:
        """The unbiased MMD² of all rows so far, and its standard error."""
        total = self._here()
        sides = total._x, total._y
        if not tracing() and (fewest := min(side.size for side in sides)) < 2:
            raise ValueError(f"One sample has {fewest:.0f} row(s) so far, but needs at least 2.")
        usable = xp.all(
            xp.array([(s.size >= 2) & (s.size <= (total._room or np.inf)) for s in sides])
        )
        if isinstance(total._x, KeptRows):
            usable &= xp.all(xp.array([xp.isfinite(side.rows).all() for side in sides]))
            samples = (
                Sample(xp.nan_to_num(s.rows), mask=xp.arange(len(s.rows)) < s.count) for s in sides
            )
            found = mmd2_with_stderr(next(samples), next(samples), total._kernel, engine=engine)
        else:
            with jax_settings():
                found = estimate_from(*sides)
        return jax.tree.map(lambda value: jnp.where(usable, value, np.nan), found)

    @property
    def _form(self) -> Any:
        return jax.tree.flatten(jax.tree.map(np.shape, self._replace(_columns=None)))

    @property
    def _started(self) -> Array:
        return (self._x.size != 0) | (self._y.size != 0)

    @property
    def _room(self) -> int | None:
        return self.capacity if isinstance(self._x, KeptRows) else None

    @property
    def _kernel(self) -> Kernel:
        """For rows that are measured from the origin, which is 0 if there is no such kernel."""
        moved = self.kernel._shifted(self._origin[0])
        return self.kernel if moved is None else moved._shifted(self._origin[1])

    def _named(self, columns: Names) -> Self:
        """Names are static, and a loop's carry must keep its structure."""
        return self if tracing() else self._replace(_columns=columns)

    def _here(self) -> Self:
        return self if tracing() else to_host(self)

    @jax_settings()
    def _with(self, name: str, batch: Sample, engine: Engine | None) -> Self:
        total = self
        if not tracing() and not self._started:
            centre = shared_centre([batch])
            if centre is not None and self.kernel._shifted(centre) is not None:
                total = self._replace(_origin=in_two(centre.astype(float)))
        call = Call({name: from_origin(batch, total._origin)}, [total._kernel], kept=True)
        rows, probe, side = call.run(_summary, engine, total._started, total._probe)
        total = (
            total._replace(_probe=probe)._here()._joined(name, side if tracing() else to_host(side))
        )
        return choose(rows > 0, total, self) if tracing() else total

    def _joined(self, name: str, side: Any) -> Self:
        ours = getattr(self, f"_{name}")
        if not tracing() and self._room and ours.size + side.size > self._room:
            raise ValueError(
                f"{name} would have {ours.size + side.size:,} rows, past the capacity of "
                f"{self._room:,}. Raise it, or use a kernel from random_features or nystrom."
            )
        return self._replace(**{f"_{name}": ours.joined(side)})


@jax_settings()
def _features(kernel: Kernel, probe: Array) -> Any:
    return features_of(for_rows(kernel, None, probe.ndim), Frame(probe))


def _summary(engine: Engine, started: Array, probe: Array, batch: Sample, kernel: Kernel) -> Any:
    rows = xp.asarray(count(engine, batch), np.int32)
    probe = xp.where(started, probe, frame_of(engine, batch).probe)
    if not kernel._has_features():
        return (
            rows,
            probe,
            KeptRows(rows, take(engine, [batch], np.arange(room_in(engine, batch))).points),
        )
    (blocks,) = rows_of(engine, batch)
    return rows, probe, moments_of(engine, _features(kernel, probe), blocks, rows)
