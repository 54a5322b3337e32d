"""A fixed sample whose own pairs are summed once."""

import contextlib
import dataclasses

import jax
import numpy as np
from jax import Array

from jmmd._arrays import any_in_batch, cond, stop_gradient, xp
from jmmd._call import Call
from jmmd._devices import Engine
from jmmd._engine.blocks import XX, block_weights, from_sums
from jmmd._engine.choose import bind, frame_of
from jmmd._engine.gram import rows_of
from jmmd._engine.replicas import Replicas, totals_with_replicas
from jmmd._engine.rounding import LostDigitsError
from jmmd._estimators.embedded import after_networks, through_networks
from jmmd._estimators.mmd import mmd2, squared_mmd
from jmmd._estimators.normal import Normal, kernels_for_normal
from jmmd._kernels.base import Kernel
from jmmd._pytree import STATIC, Frozen
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._samples.validate import RowForm, form_of
from jmmd._types import MaybeNone, SomeKernel

_ALL, _DISTINCT, _LEVEL = range(3)  # the entries of `sums_within`


class Reference(Frozen):
    """A sample that many batches are compared with, as a pytree that holds its own term.

        Reference(y, kernel).mmd2(x) = mmd2(x, y, kernel)

    A call then takes time in proportion to len(x) len(y), and not to len(y)². A `Deep` kernel's
    network runs on `y` once. The kernel is fixed from here on: for a gradient in it or in `y`, make
    the `Reference` inside the function that you differentiate.

    Args:
        y: Rows, a `Sample` or a `Normal`.
        kernel: A `Kernel`.
        engine: How its own pairs are summed.

    Examples:
        >>> reference = jmmd.Reference([1, 2, 4], jmmd.RBF(1.0))
        >>> print(f"{reference.mmd2([0, 1, 2]):.4f}")
        0.2221

    References:
        Gretton and others (2012), A Kernel Two-Sample Test.
    """

    kernel: SomeKernel
    _rows: Sample | Normal
    _own: Array | MaybeNone  # from `sums_within`; None for a `Normal`
    _form: RowForm | None = dataclasses.field(default=None, metadata=STATIC)  # before networks

    def __init__(self, y: SampleLike, kernel: Kernel, *, engine: Engine | None = None) -> None:
        if isinstance(y, Normal):  # whose own term costs nothing
            self.kernel, self._rows, self._own = kernels_for_normal(y, kernel)[0], y, None
            return
        y = as_sample(y, "y")
        self.kernel, self._rows = kernel, _copied(through_networks("y", y, kernel, engine))
        self._form = form_of(y) if kernel._any_shape() else None
        self._own = sums_within("y", self._rows, after_networks(kernel), engine)

    def mmd2(self, x: SampleLike, *, unbiased: bool = False, engine: Engine | None = None) -> Array:
        """`jmmd.mmd2` between `x` and the reference. If unbiased with groups, it sums all pairs."""
        if isinstance(self._rows, Normal):
            return mmd2(x, self._rows, self.kernel, unbiased=unbiased, engine=engine)
        samples = {"y": self._rows, "x": through_networks("x", x, self.kernel, engine, self._form)}
        return against(samples, self._own, after_networks(self.kernel), bool(unbiased), engine)


def sums_within(name: str, rows: Sample, kernel: Kernel, engine: Engine | None) -> Array:
    """The sums over all of a reference's pairs and over distinct ones, and the level they lack."""
    call = Call({name: rows}, [kernel], signed=True)
    sums, once = call.run(_sums_within, engine), call.counts_rows_once(engine)
    if once is True:
        return sums
    # Copies of the rows spoil only the sum over distinct pairs.
    return xp.where(once | (np.arange(len(sums)) != _DISTINCT), sums, np.nan)


def against(
    samples: dict[str, Sample],
    stored_sums: Array,
    kernel: Kernel,
    unbiased: bool,
    engine: Engine | None,
) -> Array:
    """MMD² of two samples, of which the first has these `sums_within`."""
    call = Call(samples, [kernel], min_rows=2 if unbiased else 1, signed=not unbiased)
    if not (unbiased and any(sample.groups is not None for sample in call.samples)):
        with contextlib.suppress(LostDigitsError):
            return call.run_as_stored(
                _against, engine, stored_sums, takes_replicas=True, unbiased=unbiased
            )
    return call.run(squared_mmd, engine, takes_replicas=True, unbiased=unbiased)


def _copied(sample: Sample) -> Sample:
    """A copy, so that writing to the caller's arrays cannot part the rows from their sums."""
    return jax.tree.map(lambda v: v.copy() if isinstance(v, np.ndarray) else v, sample)


def _sums_within(engine: Engine, y: Sample, kernel: Kernel) -> Array:
    frame = dataclasses.replace(frame_of(engine, y), centred=False)
    gram, rows = bind(engine, kernel, frame), rows_of(engine, y)
    sums = [gram.totals(rows, [(0, 0)], distinct)[0] for distinct in (False, True)]
    return xp.array([*sums, gram.summand.level], y.points.dtype)


def _against(
    engine: Engine,
    stored_sums: Array,
    y: Sample,
    x: Sample,
    kernel: Kernel,
    unbiased: bool,
    replicas: Replicas = (),
) -> Array:
    gram, rows = bind(engine, kernel, frame_of(engine, y, x)), rows_of(engine, y, x)
    xx, xy = totals_with_replicas(gram, rows, replicas, [(1, 1), (1, 0)], unbiased)
    weights = block_weights(engine, rows[1], rows[0], unbiased)
    # The stored sum has its own level, and a wide kernel would show a change in the last digit.
    change_of_level = stop_gradient(stored_sums[_LEVEL] - gram.summand.level)
    yy = stored = stored_sums[_DISTINCT if unbiased else _ALL] + weights[1] * change_of_level
    centred = gram.summand.is_centred
    if centred is not False:  # it is true or traced, and the stored sum is never centred
        yy = cond(
            any_in_batch(centred), lambda: gram.totals(rows, [XX], unbiased)[0], lambda: stored
        )
    return gram.summand.checked(from_sums([xx, yy, xy], weights), rows, unbiased)
