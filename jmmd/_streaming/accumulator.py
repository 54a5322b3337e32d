"""The unbiased estimate and its error bar, from batches."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jmmd._arrays import for_xp, jax_settings, may_be, xp
from jmmd._call import Call
from jmmd._call.float64 import are_readable
from jmmd._call.shards import is_tracked, takes_shards
from jmmd._checks import check_count, check_fits
from jmmd._designs.selection import capacity as room_in
from jmmd._designs.selection import count, take
from jmmd._devices import Engine, axes_of, engine_or_default
from jmmd._engine.choose import frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.projection import Features, features_of
from jmmd._estimators.variance import Estimate, mmd2_with_stderr
from jmmd._formulas.interface import check_is_kernel
from jmmd._formulas.mapped import RowType, for_rows
from jmmd._formulas.plans import PROBE_ROWS, Frame
from jmmd._kernels.base import Kernel
from jmmd._numerics import cast, choose, middle
from jmmd._pytree import STATIC, Frozen, is_traced
from jmmd._samples.integers import changes_integers
from jmmd._samples.precision import FLOAT32_REACH, extent_of, loses_digits
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Names
from jmmd._streaming.batches import (
    agreed_names,
    checked_batch,
    from_origin,
    host_zeros,
    keeps_digits,
    origin_for,
    rounded,
    with_names,
)
from jmmd._streaming.summaries import (
    FeatureMoments,
    KeptRows,
    Powers,
    estimate_from,
    feature_moments,
)
from jmmd._types import AnyArray, Flag, Real, SomeKernel

Summary = Any  # `FeatureMoments` or `KeptRows`: an accumulator has one kind for both samples

_TAME = 1e-6, 1e7  # lengths whose fourth powers float32 can add up
_FEW_ROWS = 64  # a smaller batch cannot show that float32 is safe, so it is taken in float64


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

    kernel: SomeKernel
    capacity: int | None = dataclasses.field(metadata=STATIC)
    _origin: AnyArray  # that rows are measured from, see `in_two`
    _probe: Array  # typical rows of the first batch, which fix the features
    _x: Summary
    _y: Summary
    _columns: Names = dataclasses.field(default=None, metadata=STATIC)

    def __init__(
        self, kernel: Kernel, *, dim: int | tuple[int, ...], capacity: int | None = None
    ) -> None:
        shape = tuple(check_count(n, "dim", 1) for n in (dim if isinstance(dim, tuple) else [dim]))
        for_rows(check_is_kernel(kernel), RowType(shape))._check_rows(shape)
        self.kernel, self._origin = kernel, host_zeros(2, *shape)
        self._probe = host_zeros(PROBE_ROWS, *shape)
        self.capacity = None if capacity is None else check_count(capacity, "capacity", 2)
        empty: Summary
        if kernel._has_features():
            origin = jax.eval_shape(lambda probe: _features(kernel, probe).origin, self._probe)
            (width,) = origin.shape
            check_fits(16.0 * width**2, f"Moments of {width} features", "Use fewer")
            powers = Powers(host_zeros(width, width), host_zeros(width), host_zeros())
            empty = FeatureMoments.of(host_zeros(), host_zeros(width), powers)
        elif self.capacity is None:
            raise ValueError(
                f"{type(kernel).__name__} needs every row, so give capacity=the most rows a side. "
                "For constant memory, use a kernel from random_features or nystrom."
            )
        else:
            check_fits(8.0 * self.capacity * math.prod(shape), "The rows", "Lower capacity")
            empty = KeptRows(host_zeros().astype(np.int32), host_zeros(self.capacity, *shape))
        self._x, self._y, self._columns = empty, empty, None

    @jax_settings()
    def update(
        self, x: SampleLike = None, y: SampleLike = None, *, engine: Engine | None = None
    ) -> Self:
        """The accumulator with more rows of x, y or both. A traced batch may be all masked."""
        batches = {name: batch for name, batch in (("x", x), ("y", y)) if batch is not None}
        if not batches:
            raise ValueError("update got no rows. Give x, y or both.")
        state, columns = for_xp(self), self._columns
        for name, batch in batches.items():
            sample = checked_batch(name, batch, self._probe.shape[1:])
            columns = agreed_names(name, sample._columns, columns)
            state = state._with(name, sample, engine)
        return with_names(state, columns)

    @jax_settings()
    def merge(self, other: Self) -> Self:
        """The accumulator that also has the rows of another one for the same kernel."""
        if not isinstance(other, Accumulator) or self._form != other._form:
            raise ValueError("To merge, both must be accumulators of one kernel, dim and capacity.")
        columns = agreed_names("The other accumulator", other._columns, self._columns)
        ours, theirs = for_xp(self), for_xp(other)
        kernels = (
            jax.tree.leaves(cast(state.kernel, self._probe.dtype)) for state in (ours, theirs)
        )
        same = xp.all(xp.array([xp.all(a == b) for a, b in zip(*kernels, strict=True)]))
        if not may_be(same):
            raise ValueError(
                "The kernels' parameters differ. Make both accumulators from one kernel."
            )
        with ours._in_float64(True) as widen:
            ours, theirs = widen(ours), widen(theirs)
            frames = (ours._origin, ours._probe), (theirs._origin, theirs._probe)
            origin, probe = choose(ours._started, *frames)
            step = xp.sum(theirs._origin - origin, axis=0)
            step *= xp.where(same, 1, np.nan).astype(step.dtype)  # traced kernels may yet differ
            ours = ours._replace(_origin=origin, _probe=probe)
            ours = ours._framed_for(theirs._probe + step, theirs._started)
            sides = theirs._sides_in(ours, step)
            merged = for_xp(ours._joined("x", sides[0])._joined("y", sides[1]))
        return with_names(merged._held_in(self._probe.dtype), columns)

    @jax_settings()
    def estimate(self, *, engine: Engine | None = None) -> Estimate:
        """The unbiased MMD² of all rows so far, and its standard error."""
        state = for_xp(self)
        sides = state._x, state._y
        fewest = xp.minimum(state._x.size, state._y.size)
        if not may_be(fewest >= 2):
            raise ValueError(f"One sample has {fewest:.0f} row(s) so far, but needs at least 2.")
        room = state._room or np.inf
        usable = xp.all(xp.array([(side.size >= 2) & (side.size <= room) for side in sides]))
        if isinstance(state._x, KeptRows):
            usable &= xp.all(xp.array([xp.isfinite(side.rows).all() for side in sides]))
            x, y = (
                Sample(xp.nan_to_num(s.rows), mask=xp.arange(len(s.rows)) < s.count) for s in sides
            )
            estimate = mmd2_with_stderr(x, y, state._kernel, engine=_for_kept(engine))
        else:
            wide = state._held_in(np.float64)
            estimate = cast(estimate_from(wide._x, wide._y), state._probe.dtype)
        return jax.tree.map(lambda value: jnp.where(usable, value, np.nan), estimate)

    @property
    def _form(self) -> object:
        return jax.tree.flatten(jax.tree.map(np.shape, self._replace(_columns=None)))

    @property
    def _started(self) -> Array:
        return (self._x.size != 0) | (self._y.size != 0)

    @property
    def _room(self) -> int | None:
        return self.capacity if isinstance(self._x, KeptRows) else None

    @property
    def _kernel(self) -> Kernel:
        """The kernel for rows measured from the origin, which is 0 if there is no such kernel."""
        moved = self.kernel._shifted(self._origin[0])
        return self.kernel if moved is None else moved._shifted(self._origin[1])

    @contextlib.contextmanager
    def _in_float64(self, wanted: bool) -> Iterator[Callable[[Self], Self]]:
        """Turns float64 on for concrete work with built-in kernels, and gives the way into it."""
        if wanted and keeps_digits() and not self.kernel._any_shape():
            with jax.enable_x64(True):
                yield lambda state: state._held_in(np.float64)
        else:
            yield lambda state: state

    def _held_in(self, dtype: DTypeLike) -> Self:
        if not keeps_digits():
            return self
        state = self._replace(_origin=self._origin.astype(dtype), _probe=self._probe.astype(dtype))
        if isinstance(self._x, KeptRows):
            return state
        return state._replace(_x=self._x.held_in(dtype), _y=self._y.held_in(dtype))

    def _framed_for(self, probe: Array, real: Flag) -> Self:
        """The state with this probe, if it is `real`, in the columns where it is far nearer to 0.

        Ours may have come from rows that hold a code, such as -99999999.
        """
        probe = probe.astype(np.float32).astype(probe.dtype)  # so that storing it changes nothing
        nearer = FLOAT32_REACH * abs(middle(probe)) < abs(middle(self._probe))
        probe = xp.where(real & (nearer | ~self._started), probe, self._probe)
        framed = self._replace(_probe=probe)
        sides = self._sides_in(framed, 0.0)
        return framed._replace(_x=sides[0], _y=sides[1])

    def _sides_in(self, other: Self, step: Real) -> list[Summary]:
        """The summaries in the other's frame, whose origin is `step` before this one's."""
        if isinstance(self._x, KeptRows):
            return [side._replace(rows=side.rows + step) for side in (self._x, self._y)]
        kernel, probes = cast(other._kernel, other._probe.dtype), (self._probe + step, other._probe)
        turn = for_rows(kernel, RowType(other._probe.shape[1:]))._turn(*map(Frame, probes))
        shift = turn(_features(kernel, probes[0]).origin) - _features(kernel, probes[1]).origin
        return [side.turned(turn, shift) for side in (self._x, self._y)]

    def _with(self, name: str, batch: Sample, engine: Engine | None) -> Self:
        state, dtype = self, self._probe.dtype
        if self.kernel._any_shape() and changes_integers(batch.points):
            raise ValueError(
                f"{name} holds integers that float32 would change. Give a stream their embeddings."
            )
        if not may_be(self._started):
            origin = origin_for(batch)
            if self.kernel._shifted(origin[0]) is not None:
                state = self._replace(_origin=origin)
        rows = from_origin(batch, state._origin)
        with state._in_float64(state._needs_float64(batch, rows)) as widen:
            state = widen(state)
            call = Call({name: rounded(rows, state._probe.dtype)}, [state._kernel], kept=True)
            size, probe = for_xp(call.run(_probe, engine, checks_input=True))
            state = state._framed_for(probe, size > 0)
            keeps_rows = isinstance(state._x, KeptRows)
            side = call.run(_summary, engine, state._probe, checks_input=keeps_rows)
            state = state._joined(name, for_xp(side))
        return choose(size > 0, state, self) if is_traced(size) else state._held_in(dtype)

    def _needs_float64(self, batch: Sample, rows: Sample) -> bool:
        """Whether float32 might lose digits of these rows, among themselves or beside the probe."""
        if not (keeps_digits() and are_readable(rows)):
            return False
        if isinstance(self._x, KeptRows):
            return loses_digits(batch.points) or bool(self._origin.any())
        if len(rows.points) < _FEW_ROWS or rows.points.ndim > 2:
            return True
        both = [rows, *([Sample(self._probe)] if self._started else [])]
        with np.errstate(all="ignore"):
            extent = extent_of(both)
        in_range = _TAME[0] < extent.radius and extent.reach < _TAME[1]
        return not in_range or extent.crowded or self._kernel._float32_fails(extent)

    def _joined(self, name: str, side: Summary) -> Self:
        ours = getattr(self, f"_{name}")
        if self._room and not may_be(ours.size + side.size <= self._room):
            raise ValueError(
                f"{name} would have {ours.size + side.size:,} rows, past the capacity of "
                f"{self._room:,}. Raise it, or use a kernel from random_features or nystrom."
            )
        return self._replace(**{f"_{name}": ours.joined(side)})


@jax_settings()
def _features(kernel: Kernel, probe: Array) -> Features:
    return features_of(for_rows(kernel, RowType(probe.shape[1:])), Frame(probe))


def _for_kept(engine: Engine | None) -> Engine:
    """The engine for kept rows, of which every device has all, though types may not show it."""
    engine = engine_or_default(engine)
    if not takes_shards(engine):
        return engine
    unknown = [axis for axis in axes_of(engine) if not is_tracked(axis)]
    return dataclasses.replace(engine, replicated=dict.fromkeys("xy", unknown) if unknown else ())


def _probe(engine: Engine, batch: Sample, _: Kernel) -> tuple[Array, Array]:
    return xp.asarray(count(engine, batch), np.int32), frame_of(engine, batch).probe


def _summary(engine: Engine, probe: Array, batch: Sample, kernel: Kernel) -> Summary:
    """What is kept of a batch: its moments, or its rows, which `estimate` checks all together."""
    rows = xp.asarray(count(engine, batch), np.int32)
    if not kernel._has_features():
        return KeptRows(rows, take(engine, [batch], np.arange(room_in(engine, batch))).points)
    (blocks,) = rows_of(engine, batch)
    return feature_moments(engine, _features(kernel, probe), blocks, rows)
