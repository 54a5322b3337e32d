"""The one boundary between what a user passes and what a core computes."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmmd._arrays import all_finite, jax_settings, stop_gradient, to_host, tracing, xp
from jmmd._designs.selection import take
from jmmd._designs.units import count_units, with_units
from jmmd._devices import Engine, largest, total
from jmmd._engine.choose import frame_of
from jmmd._engine.meshes import on_mesh, placed
from jmmd._engine.rounding import LostDigitsError
from jmmd._formulas.interface import AbstractKernel, check_is_kernel, kernels_in, map_kernels
from jmmd._formulas.mapped import for_rows
from jmmd._formulas.plans import PROBE_ROWS, Frame
from jmmd._numerics import (
    cast,
    choose,
    flattened_by_rounding,
    nan_unless,
    with_gradient_if,
    working_dtype,
)
from jmmd._pytree import STATIC, PyTree, is_traced
from jmmd._samples.buckets import bucket, end_to_end, pad
from jmmd._samples.integers import with_whole_numbers
from jmmd._samples.labels import coded
from jmmd._samples.precision import (
    centred,
    check_not_blurred,
    extent_of,
    in_float64,
    loses_digits,
    on_host,
    shared_centre,
    to_device_precision,
    without_masked,
)
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import validate


class Given(AbstractKernel):
    """In a core's result, stands for the caller's own kernel, or for what was learned from it."""

    index: int = dataclasses.field(metadata=STATIC)
    learned: Any = None


class _Rules(NamedTuple):
    """The static part of `Call.run`."""

    per_row: bool
    fewest_units: int
    checks_input: bool
    signed: bool


class Call:
    """Checked samples and kernels, centred together where that changes nothing.

    Concrete input of which float32 would keep fewer than three digits is computed in float64.

    Args:
        named: The samples, under the names that errors give them.
        kernels: None at all stands for kernels of x - y that the core will choose.
        whole: Samples that get a result per row, and so must keep their masked rows.
        joined: Whether the core takes them as one sample, from `end_to_end`.
        kept: Whether the core's result holds rows or sums, so that the caller sees to their digits.
        rules: For `validate`.
    """

    def __init__(
        self,
        named: Mapping[str, SampleLike],
        kernels: Sequence[Any] = (),
        *,
        whole: Collection[str] = (),
        joined: bool = False,
        kept: bool = False,
        **rules: Any,
    ) -> None:
        self._given = [check_is_kernel(kernel) for kernel in kernels]
        any_shape = bool(kernels) and all(kernel._any_shape() for kernel in kernels)
        self._joined, self._least = joined, rules.get("min_rows", 1)
        self._signed = rules.get("signed", False)
        checked = validate(named, any_shape=any_shape, **rules)
        checked = (
            with_whole_numbers(dict(zip(named, checked, strict=True))) if any_shape else checked
        )
        self._form = checked[0]._layout, checked[0].points.ndim
        self._kernels = self.for_rows(list(kernels))
        for kernel in self._kernels:
            kernel._check_rows(checked[0].points.shape[1:])
            kernel._check_values()
        counted = list(map(without_masked, checked))
        if (centre := shared_centre(counted)) is not None:
            shifted = [kernel._shifted(centre) for kernel in self._kernels]
            centre, self._kernels = (None, self._kernels) if None in shifted else (centre, shifted)
        counted = [centred(sample, centre) for sample in counted]
        samples = [
            centred(sample, centre) if name in whole else own
            for name, sample, own in zip(named, checked, counted, strict=True)
        ]
        self.samples = list(map(to_device_precision, samples, named))
        self._in_float64, self._unrounded = False, None
        if any_shape and not kept and not checked[0]._layout and _are_on_host(counted):
            check_not_blurred(counted, "a network takes float32", share_of_columns=0.5)
        elif not (kept or any_shape) and _may_take_float64(counted, self._kernels):
            self._unrounded = dict(zip(named, samples, strict=True))
            if _needs_float64(counted, self._kernels) and not self._widen():
                check_not_blurred(counted, "the kernel's own code does not take float64")

    def _widen(self) -> bool:
        """Go over to float64, if that can be done and has not been."""
        if self._in_float64 or not self._unrounded:
            return False
        samples = in_float64(list(self._unrounded.values()))
        with jax.enable_x64(True):
            if not all(_takes_float64(k, self.samples[0].points.shape[1:]) for k in self._kernels):
                return False
            self.samples = list(map(to_device_precision, samples, self._unrounded))
        self._in_float64 = True
        return True

    def for_rows(self, tree: PyTree) -> PyTree:
        """The tree with its kernels in the form that cores get."""
        if self._form == (None, 2):
            return tree
        return map_kernels(lambda kernel: for_rows(kernel, *self._form), tree)

    @property
    def rows(self) -> list[int]:
        """The samples' lengths, before any padding. Methods are chosen from these."""
        return [len(sample.points) for sample in self.samples]

    @property
    def columns(self) -> int:
        return int(self.samples[0].points.shape[1])

    def run(
        self, core: Callable[..., Any], engine: Engine | None, *args: Any, **options: Any
    ) -> Any:
        """`_run`, again in float64 if the core finds that it has lost digits."""
        try:
            return self._run(core, engine, *args, **options)
        except LostDigitsError:
            if not self._widen():
                raise
        return self._run(core, engine, *args, **options)

    def run_as_stored(
        self, core: Callable[..., Any], engine: Engine | None, *args: Any, **options: Any
    ) -> Any:
        """For a core that takes sums which were stored, and so are no good in float64."""
        if self._in_float64:
            raise LostDigitsError("These rows need float64.")
        return self._run(core, engine, *args, **options)

    def _run(
        self,
        core: Callable[..., Any],
        engine: Engine | None,
        *args: PyTree,
        per_row: bool = False,
        checks_input: bool = False,
        **options: Any,
    ) -> Any:
        """`core(engine, *args, *samples, *kernels, **options)`, written for one device's rows.

        The options are static. Samples arrive in one float type, with masked rows replaced by a
        real one. A bad traced value in any sample or kernel makes every float in the result NaN.
        The core returns values that all devices agree on, or a pair of those and `PerRow` values
        if `per_row` is set. A core that `checks_input` applies `usable` by itself.
        """
        engine = Engine() if engine is None else engine
        if not isinstance(engine, Engine):
            raise TypeError(f"engine must be a jmmd.Engine or None, but is {engine!r:.80}.")
        args = _map_samples(coded, (*args, *self.samples))
        args = (
            (*args[: -len(self.rows)], end_to_end(args[-len(self.rows) :]))
            if self._joined
            else args
        )
        args = (*args, *self._kernels)
        with jax.enable_x64(True) if self._in_float64 else contextlib.nullcontext():
            if engine.axis_name is None and not tracing() and _are_on_host(args):
                result = _in_numpy(engine, functools.partial(core, **options), args)
            else:
                # A Python float and an array of the same value would otherwise compile separately.
                args = jax.tree.map(lambda v: np.asarray(v) if type(v) is float else v, args)
                engine, args = placed(engine, args if tracing() else tuple(map(_bucketed, args)))
                rules = _Rules(per_row, self._least, checks_input, self._signed)
                result = _compiled(core)(engine, tuple(options.items()), rules, *args)
            if self._in_float64:
                result = jax.tree.map(_narrowed, result)
        return map_kernels(self._restored, result)

    def _restored(self, kernel: AbstractKernel) -> AbstractKernel:
        """Cores see kernels rounded and centred with the rows. Callers get their own back."""
        if not isinstance(kernel, Given):
            parts = kernel._parts()
            return kernel._replace(**map_kernels(self._restored, vars(kernel))) if parts else kernel
        given = self._given[kernel.index]
        if kernel.learned is None:
            return given
        learned = jax.tree.map(_as_given, self.for_rows(given), kernel.learned)
        return jax.tree.unflatten(jax.tree.structure(given), jax.tree.leaves(learned))


def _as_given(old: Any, new: Any) -> Any:
    """A learned parameter keeps the type of the array that it started as."""
    if new is None:
        return old
    return new.astype(jnp.result_type(old)) if hasattr(old, "dtype") else new


def _are_on_host(tree: PyTree) -> bool:
    return all(map(on_host, jax.tree.leaves(tree)))


def _may_take_float64(samples: list[Sample], kernels: list[AbstractKernel]) -> bool:
    """Under a transformation, it is only for concrete rows that float32 would round."""
    if not _are_on_host(samples):
        return False
    if working_dtype(*(sample.points for sample in samples)) != np.float32:
        return False
    if tracing():
        return jax.default_backend() != "tpu" and any(loses_digits(s.points) for s in samples)
    return _are_on_host(kernels)


def _needs_float64(samples: list[Sample], kernels: list[AbstractKernel]) -> bool:
    exact = not any(loses_digits(sample.points) for sample in samples)
    if exact and kernels and all(k._is_bounded() and k._terms() for k in kernels):
        return False  # nothing is rounded, and such kernels take differences where they must
    with np.errstate(all="ignore"):
        extent = extent_of(samples)
    known = not any(map(is_traced, jax.tree.leaves(kernels)))
    return extent.crowded or any(
        k._float32_fails(extent) if known else extent.is_wild for k in kernels
    )


def _takes_float64(kernel: AbstractKernel, shape: tuple[int, ...]) -> bool:
    """Whether it can be traced in float64, which a kernel of one's own need not allow."""

    def tile(kernel: AbstractKernel, rows: Any) -> Any:
        plan = cast(kernel, rows.dtype)._plan(Frame(rows), True)
        return plan.tile(plan.embed(rows), plan.embed(rows))

    if kernel._needs_jax():
        try:
            jax.eval_shape(tile, kernel, jax.ShapeDtypeStruct((PROBE_ROWS, *shape), np.float64))
        except (TypeError, ValueError):
            return False
    return True


def _narrowed(array: Any) -> Any:
    wide = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}
    return array.astype(wide[array.dtype]) if array.dtype in wide else array


def optional(kernel: Any) -> list[Any]:
    return [] if kernel is None else [kernel]


def _in_numpy(engine: Engine, core: Callable[..., Any], args: PyTree) -> PyTree:
    """Run the core in NumPy. Its loops over tiles are compiled, and run where the input was."""
    arrays = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    device = next((next(iter(array.devices())) for array in arrays if array.committed), None)
    args = to_host(args)
    with (
        jax.default_device(device) if device else contextlib.nullcontext(),
        jax_settings(engine.precision),
        np.errstate(all="ignore"),
    ):
        dtype, args = _cleaned(engine, args)
        result = to_host(core(engine, *args))
    result = cast(result, dtype)
    scalar = device is None and isinstance(result, np.ndarray) and not result.ndim
    return _on_device(result) if scalar else jax.device_put(result, device)


@jax.jit
def _on_device(scalar: Any) -> Any:
    """Ten times as quick as `jax.device_put`, which would be a fifth of a small call."""
    return scalar


@functools.cache
def _compiled(core: Callable[..., Any]) -> Callable[..., Any]:
    def run(engine: Engine, options: Any, rules: _Rules, *args: PyTree) -> PyTree:
        def on_device(*args: PyTree) -> PyTree:
            inner = dataclasses.replace(engine, mesh=None)
            with jax_settings(engine.precision):
                enough = _enough(inner, args, rules.fewest_units)
                _, args = _cleaned(inner, with_gradient_if(enough, args))
                result = core(inner, *args, **dict(options))
                sound = enough & _weights_in_range(inner, args, rules.signed)
                if not rules.checks_input:
                    sound &= usable(inner, args)
            return nan_unless(sound, result)

        return (
            on_device(*args)
            if engine.mesh is None
            else on_mesh(engine, on_device, args, rules.per_row)
        )

    run.__name__ = core.__name__
    return jax.jit(run, static_argnums=(0, 1, 2))


def _bucketed(arg: PyTree) -> PyTree:
    """Host rows on their way to a mesh, padded to one of eight lengths in each doubling."""
    if isinstance(arg, Sample) and all(isinstance(a, np.ndarray) for a in jax.tree.leaves(arg)):
        return pad(arg, bucket(len(arg.points), 8, 8))
    return arg


def _cleaned(engine: Engine, args: PyTree) -> tuple[Any, PyTree]:
    dtype = working_dtype(*(sample.points for sample in _samples_in(args)))

    def clean(arg: Any) -> Any:
        if not isinstance(arg, Sample):
            return cast(arg, dtype)
        points, mask, weights = xp.asarray(arg.points, dtype), arg.mask, arg.weights
        if mask is not None:
            # A real row, and not zeros, since a kernel need not be finite at 0.
            filler = take(engine, [arg._replace(points=points)], np.zeros(1, int)).points
            points = choose(mask, points, stop_gradient(filler))
        if weights is not None:
            weights = xp.where(True if mask is None else mask, weights.astype(dtype), 0)
            weights = weights / largest(engine, xp.abs(weights))
        return arg._replace(points=points, weights=weights)

    args = jax.tree.map(clean, args, is_leaf=_is_sample)
    return dtype, _map_samples(functools.partial(with_units, engine), args)


def _enough(engine: Engine, args: PyTree, least: int) -> Any:
    """Whether each sample has `least` units that count. If not, there is no value or gradient."""
    enough: Any = True
    for sample in _samples_in(args):
        if sample.weights is not None:
            kept = sample.weights != 0
            sample = sample._replace(mask=kept if sample.mask is None else kept & sample.mask)
        if sample.mask is not None or (sample.groups is not None and least > 1):
            rows = sample._replace(weights=None, groups=sample.groups if least > 1 else None)
            enough &= count_units(engine, rows) >= least
    return enough


def _weights_in_range(engine: Engine, args: PyTree, signed: bool) -> Any:
    def in_range(weights: Any) -> Any:
        return total(engine, weights) > 0 if signed else total(engine, ~(weights >= 0)) == 0

    given = (sample.weights for sample in _samples_in(args) if sample.weights is not None)
    return functools.reduce(operator.and_, map(in_range, given), True)


def usable(engine: Engine, args: PyTree) -> Any:
    """What `Call` checks or mends in concrete rows and parameters, as one traced boolean."""
    if not tracing():
        return True
    samples, kernels = _samples_in(args), kernels_in(args)
    checks = [kernel._valid() for kernel in kernels]
    widths = [own for kernel in kernels if (own := kernel._bandwidth()) is not np.inf]
    for sample in samples if widths else ():
        least = stop_gradient(functools.reduce(jnp.minimum, widths))
        checks.append(~flattened_by_rounding(frame_of(engine, sample).probe, least))
    finite = all_finite([sample.points for sample in samples])
    return functools.reduce(operator.and_, checks, total(engine, ~finite[None]) == 0)


def _map_samples(change: Callable[[list[Sample]], Sequence[Sample]], tree: PyTree) -> PyTree:
    """Change all samples of the tree together."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_sample)
    found = iter(change(list(filter(_is_sample, leaves))))
    return structure.unflatten([next(found) if _is_sample(leaf) else leaf for leaf in leaves])


def _samples_in(tree: PyTree) -> list[Sample]:
    return list(filter(_is_sample, jax.tree.leaves(tree, is_leaf=_is_sample)))


def _is_sample(value: Any) -> bool:
    return isinstance(value, Sample)
