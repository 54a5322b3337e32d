"""`Call`: it checks what a user passes, and chooses the way to run a core on it."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd._arrays import in_shard_map, jax_settings, tracing
from jmmd._call.cleaning import map_samples
from jmmd._call.float64 import (
    are_readable,
    is_finite,
    may_take_float64,
    narrowed,
    needs_float64,
    takes_float64,
)
from jmmd._call.programs import (
    Core,
    RunOptions,
    bucketed,
    compiled,
    cpu_for_small_rows,
    in_numpy,
    runs_on_cpu,
)
from jmmd._call.shards import (
    dealt,
    lie_as_said,
    returned,
    shard_counts,
    shards_of,
    takes_shards,
    with_one_key,
)
from jmmd._devices import Engine, engine_or_default
from jmmd._engine.meshes import PerRow, placed
from jmmd._engine.rounding import LostDigitsError
from jmmd._formulas.interface import AbstractKernel, check_is_kernel, map_kernels
from jmmd._formulas.mapped import RowType, for_rows, type_of_rows
from jmmd._numerics import nan_unless
from jmmd._pytree import STATIC
from jmmd._samples.buckets import end_to_end
from jmmd._samples.integers import with_whole_numbers
from jmmd._samples.labels import coded
from jmmd._samples.precision import (
    centred,
    check_not_blurred,
    in_float64,
    shared_centre,
    to_device_precision,
    without_masked,
)
from jmmd._samples.sample import Sample, SampleLike, as_sample
from jmmd._samples.validate import Demands, check_rows, validate
from jmmd._types import Flag, PyTree


class Given(AbstractKernel):
    """A stand-in, in a core's result, for the caller's kernel or for what was learned from it."""

    index: int = dataclasses.field(metadata=STATIC)
    learned: PyTree = None


class Call:
    """Checked samples and kernels, centred together where that changes nothing.

    Concrete input of which float32 would keep fewer than three digits is computed in float64.

    Args:
        named: The samples, under the names that errors give them.
        kernels: None at all stands for kernels of x - y that the core will choose.
        whole: Samples that get a result per row, and so must keep their masked rows.
        joined: Whether the core takes them as one sample, from `end_to_end`.
        kept: Whether the caller keeps rows or sums from the result. It then chooses their
            precision itself, and the call never goes over to float64.
        centre_rows: False for rows whose distance from 0 matters to the core.
        demands: What `validate` is to ask of the samples.
    """

    @jax_settings()
    def __init__(
        self,
        named: Mapping[str, SampleLike],
        kernels: Sequence[AbstractKernel] = (),
        *,
        whole: Collection[str] = (),
        joined: bool = False,
        kept: bool = False,
        centre_rows: bool = True,
        **demands: Unpack[Demands],
    ) -> None:
        self._given = [check_is_kernel(kernel) for kernel in kernels]
        self._names = list(named)
        self._whole = whole
        self._joined = joined
        self._min_rows = demands.get("min_rows", 1)
        self._signed = demands.get("signed", False)
        self._remedy = demands.get("remedy", "")
        # Repeating every row leaves a sample's mean embedding alone, and its own distances too.
        self._copies_matter = not self._signed and (len(named) > 1 or self._min_rows > 1 or kept)
        self._on_shard = in_shard_map()
        if self._on_shard:  # only the engine can tell how many rows there are in all
            demands["min_rows"] = 1
        any_shape = bool(kernels) and all(kernel._any_shape() for kernel in kernels)
        checked, self._row_type = _checked(named, any_shape, demands)

        self._kernels = self.for_rows(list(kernels))
        for kernel in self._kernels:
            kernel._check_rows(checked[0].points.shape[1:])
            kernel._check_values()

        counted = list(map(without_masked, checked))
        centre = self._shift_kernels(shared_centre(counted)) if centre_rows else None
        counted = [centred(sample, centre) for sample in counted]
        samples = [
            centred(sample, centre) if name in whole else unmasked
            for name, sample, unmasked in zip(named, checked, counted, strict=True)
        ]
        self.samples = list(map(to_device_precision, samples, named))
        self._in_float64 = False
        self._unrounded: dict[str, Sample] = {}  # the samples, if float64 is open to them
        if not kept:
            self._choose_precision(samples, counted, any_shape)

    def _shift_kernels(self, centre: np.ndarray | None) -> np.ndarray | None:
        """Fit the kernels to rows less `centre`, and return it. If any cannot be, return None."""
        if centre is None:
            return None
        shifted = [kernel._shifted(centre) for kernel in self._kernels]
        if None in shifted:
            return None
        self._kernels = shifted
        return centre

    def _choose_precision(
        self, samples: list[Sample], counted: list[Sample], any_shape: bool
    ) -> None:
        """Go over to float64 if the `counted` rows need it, or refuse them if that cannot be."""
        if any_shape:
            if not samples[0]._layout and are_readable(counted):
                check_not_blurred(counted, "a network takes float32", share_of_columns=0.5)
        elif may_take_float64(counted, self._kernels):
            self._unrounded = self._named(samples)
            if needs_float64(counted, self._kernels) and not self._widen():
                check_not_blurred(counted, "the kernel's own code does not take float64")

    def _widen(self) -> bool:
        """Go over to float64, if that can be done and has not been."""
        if self._in_float64 or not self._unrounded:
            return False
        samples = in_float64(list(self._unrounded.values()))
        with jax.enable_x64(True):
            if not all(takes_float64(k, self.samples[0].points.shape[1:]) for k in self._kernels):
                return False
            self.samples = list(map(to_device_precision, samples, self._unrounded))
        self._in_float64 = True
        return True

    def for_rows(self, tree: PyTree) -> PyTree:
        """The tree with its kernels in the form that cores get."""
        if (row_type := self._row_type) is None:
            return tree
        return map_kernels(lambda kernel: for_rows(kernel, row_type), tree)

    @property
    def rows(self) -> list[int]:
        """The samples' lengths as given: in the caller's `shard_map`, those on one device."""
        return [len(sample.points) for sample in self.samples]

    def all_rows(self, engine: Engine | None) -> list[int]:
        """The samples' lengths over all devices, before padding. Methods are chosen from these."""
        return list(map(operator.mul, self.rows, self.shard_counts(engine)))

    def shard_counts(self, engine: Engine | None) -> list[int]:
        return shard_counts(engine, self._named(self.samples))

    def _named(self, samples: Sequence[Sample]) -> dict[str, Sample]:
        return dict(zip(self._names, samples, strict=True))

    @property
    def columns(self) -> int:
        return int(self.samples[0].points.shape[1])

    def run(self, core: Core, engine: Engine | None, *args: PyTree, **options: PyTree) -> PyTree:
        """Run a core, and again in float64 if it has lost digits or a polynomial has overflowed.

        `_run` describes the core and the options.
        """
        try:
            result = self._run(core, engine, *args, **options)
            if not (self._may_overflow() and not is_finite(result) and self._widen()):
                return result
        except LostDigitsError:
            if not self._widen():
                raise
        return self._run(core, engine, *args, **options)

    def _may_overflow(self) -> bool:
        terms = (term for kernel in self._kernels for term in kernel._terms() or ())
        return not tracing() and any(term.profile == "polynomial" for term in terms)

    def run_as_stored(
        self, core: Core, engine: Engine | None, *args: PyTree, **options: PyTree
    ) -> PyTree:
        """Run a core that takes stored sums. Those are float32, so float64 is never tried."""
        if self._in_float64:
            raise LostDigitsError("These rows need float64.")
        return self._run(core, engine, *args, **options)

    def counts_rows_once(self, engine: Engine | None) -> Flag:
        """False if devices hold equal shards which neither types nor the engine call replicated."""
        engine = engine_or_default(engine)
        if not takes_shards(engine):
            return True
        samples = coded(self.samples)
        engine, shards = shards_of(engine, self._named(samples))
        return lie_as_said(engine, shards, samples, copies_matter=True)

    def _run(
        self,
        core: Core,
        engine: Engine | None,
        *args: PyTree,
        per_row: bool = False,
        checks_input: bool = False,
        takes_replicas: bool = False,
        **options: Hashable,
    ) -> PyTree:
        """`core(engine, *args, *samples, *kernels, **options)`, written for one device's rows.

        The options are static. Samples arrive in one float type, with masked rows replaced by a
        real one, and no row is on two devices. A bad traced value in any sample or kernel makes
        every float in the result NaN. The core returns values that all devices agree on.

        Args:
            args: A `PerRow` among them goes with the first sample.
            per_row: The core returns a pair, whose second part has a `PerRow` for each sample that
                is `whole`, or for each sample if none is.
            checks_input: The core applies `usable` by itself.
            takes_replicas: If any sample is replicated, the core also gets the keyword `replicas`.
        """
        engine = engine_or_default(engine)
        if self._in_float64 and engine.precision != "highest":  # a preset would round the rows
            engine = dataclasses.replace(engine, precision="highest")
        if self._on_shard and engine.mesh is None:
            counts = self.shard_counts(engine)
            for name, sample, count in zip(self._names, self.samples, counts, strict=True):
                check_rows(sample, name, self._min_rows, self._remedy, count)
        how = RunOptions(per_row, self._min_rows, checks_input, self._signed)
        with (
            jax_settings(engine.precision),
            jax.enable_x64(True) if self._in_float64 else contextlib.nullcontext(),
        ):
            *extra, samples = map_samples(coded, (*args, self.samples))
            if takes_shards(engine):
                result = self._on_shards(core, engine, options, how, extra, samples, takes_replicas)
            else:
                result = self._on_all_rows(core, engine, options, how, self._args(extra, samples))
            if self._in_float64:
                result = jax.tree.map(narrowed, result)
            return map_kernels(self._restored, result)

    def _args(self, extra: Sequence[PyTree], samples: Sequence[Sample]) -> tuple[PyTree, ...]:
        """The core's arguments after the engine. The `extra` ones are those given to `run`."""
        return (*extra, *([end_to_end(samples)] if self._joined else samples), *self._kernels)

    def _on_all_rows(
        self,
        core: Core,
        engine: Engine,
        options: Mapping[str, Hashable],
        how: RunOptions,
        args: PyTree,
    ) -> PyTree:
        """Run a core in NumPy if its input is concrete and suits a CPU, and otherwise compiled."""
        readable = engine.mesh is None and not tracing() and are_readable(args)
        on_cpu = readable and runs_on_cpu(args)
        cpu = cpu_for_small_rows(engine, args) if readable and not on_cpu else None
        if not (on_cpu or cpu):
            # Results for each row that are no `PerRow` would keep the padding.
            as_given = tracing() or (self._whole and not how.per_row)
            engine, padded = placed(engine, _with_arrays(args if as_given else bucketed(args)))
            how = how._replace(reports_nan=readable)
            result = compiled(core)(engine, tuple(options.items()), how, (), *padded)
            if not readable:
                return result
            result, has_nan = result
            if not has_nan:
                return result
            # The program cannot say why it has no answer. NumPy finds one, or raises.
        return in_numpy(engine, functools.partial(core, **options), args, cpu)

    def _on_shards(
        self,
        core: Core,
        engine: Engine,
        options: Mapping[str, Hashable],
        how: RunOptions,
        extra: Sequence[PyTree],
        samples: Sequence[Sample],
        takes_replicas: bool,
    ) -> PyTree:
        """Run a core inside the caller's `shard_map` or `pmap`."""
        engine, shards = shards_of(engine, self._named(samples))
        sound = lie_as_said(engine, shards, samples, self._copies_matter)
        shares, replicas = zip(*map(functools.partial(dealt, engine), shards, samples), strict=True)
        extra = [
            dealt(engine, shards[0], arg)[0] if _is_per_row(arg) else with_one_key(engine, arg)
            for arg in extra
        ]
        replicas = replicas if takes_replicas and any(replicas) else ()
        args = _with_arrays(self._args(extra, shares))
        result = compiled(core)(engine, tuple(options.items()), how, replicas, *args)
        if how.per_row:
            owners = iter([self._names.index(name) for name in self._whole or self._names])

            def as_given(per_row: PerRow) -> PerRow:
                owner = next(owners)
                return returned(engine, shards[owner], self.rows[owner], per_row)

            summary, per_rows = result
            result = summary, jax.tree.map(as_given, per_rows, is_leaf=_is_per_row)
        return nan_unless(sound, result)

    def _restored(self, kernel: AbstractKernel) -> AbstractKernel:
        """Cores see kernels rounded and centred with the rows. Callers get their own back."""
        if not isinstance(kernel, Given):
            parts = kernel._parts()
            return kernel._replace(**map_kernels(self._restored, vars(kernel))) if parts else kernel
        original = self._given[kernel.index]
        if kernel.learned is None:
            return original
        learned = jax.tree.map(_as_given, self.for_rows(original), kernel.learned)
        return jax.tree.unflatten(jax.tree.structure(original), jax.tree.leaves(learned))


def _checked(
    named: Mapping[str, SampleLike], any_shape: bool, demands: Demands
) -> tuple[list[Sample], RowType | None]:
    """The valid samples and, if the kernels take rows of `any_shape`, the form that those had."""
    samples = {name: as_sample(sample, name) for name, sample in named.items()}
    checked = validate(samples, any_shape=any_shape, **demands)
    if not any_shape:
        return checked, None
    checked = with_whole_numbers(dict(zip(named, checked, strict=True)))
    return checked, type_of_rows(list(samples.values()), checked[0]._layout)


def _with_arrays(args: PyTree) -> PyTree:
    """A Python float and an array of the same value would compile separately."""
    return jax.tree.map(lambda v: np.asarray(v) if type(v) is float else v, args)


def _is_per_row(value: object) -> bool:
    return isinstance(value, PerRow)


def _as_given(old: Array, new: Array | None) -> Array:
    """A learned parameter keeps the type of the array that it started as."""
    if new is None:
        return old
    return new.astype(jnp.result_type(old)) if hasattr(old, "dtype") else new


def optional(kernel: AbstractKernel | None) -> list[AbstractKernel]:
    """The kernels of a `Call`, from an argument that may be None."""
    return [] if kernel is None else [kernel]
