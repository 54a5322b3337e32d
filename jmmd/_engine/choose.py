"""The one place that chooses a back end for a kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from jax import Array

from jmmd import _native
from jmmd._arrays import at, joined, tracing, xp
from jmmd._designs.selection import capacity, count, take
from jmmd._designs.units import Parts, kept_rows
from jmmd._devices import Engine
from jmmd._engine.backends.features import FeatureGram, FeatureMaps
from jmmd._engine.backends.native.calls import padded_length
from jmmd._engine.backends.native.gram import NativeFamily, NativeGram, check_servable, unserved
from jmmd._engine.backends.sorted import Line, SortedGram, line_of
from jmmd._engine.backends.tiles import TiledFamilies, TiledGram
from jmmd._engine.backends.waves import WaveGram, affordable
from jmmd._engine.gram import Gram, Grams, Labelling, Quadratic, Tables, Widths
from jmmd._engine.projection import Features, features_of
from jmmd._formulas.distances import lay_out
from jmmd._formulas.family import family, levelled, only_term
from jmmd._formulas.interface import AbstractKernel
from jmmd._formulas.plans import Frame, probe_ranks
from jmmd._formulas.terms import Formula, Term
from jmmd._numerics import cast
from jmmd._samples.buckets import bucket, extended, padded_width
from jmmd._samples.rows import Rows, length, lengthened
from jmmd._samples.sample import Sample

# Pooled rows from which sorting and waves repay their compilation. Beside native code, that takes
# two calls on concrete rows, and a few more under a transformation, where they compile for longer.
_FEWEST_BESIDE_TILES = {"sorted": 4096, "waves": 1}
_FEWEST_BESIDE_NATIVE, _FEWEST_WHEN_TRACED = 2**15, 2**16
_FEWEST_IN_A_BATCH = 8  # rows a side; with fewer, native code's vectors are mostly padding


def frame_of(engine: Engine, *samples: Sample, all_pairs: bool = False) -> Frame:
    """With `all_pairs`, the Gram will serve only `mmd2`, `tables` or `quadratic`."""
    first = (
        samples[0]
        if samples[0].weights is None
        else samples[0]._replace(mask=kept_rows(samples[0]))
    )
    probe = take(engine, [first], probe_ranks(count(engine, first))).points
    rows = () if tracing() else tuple(sample.points for sample in samples)
    return Frame(probe, rows, capacity(engine, *samples) if all_pairs else 0)


@overload
def bind(engine: Engine, kernel: AbstractKernel, frame: Frame, levelled: bool = True) -> Gram: ...
@overload
def bind(engine: Engine, kernel: Sequence[AbstractKernel], frame: Frame) -> "_Family": ...
def bind(engine: Engine, kernel: Any, frame: Frame, levelled: bool = True) -> Any:
    """The way to sum a kernel, or a family of them under permutations, over the rows of `frame`.

    Unless `levelled`, sums are of the kernel's own values.
    """
    kernel = cast(kernel, frame.probe.dtype)
    if isinstance(kernel, Sequence):
        return _Family(engine, kernel, frame)
    native = is_native(engine, kernel)
    kernel, frame, width = _widened(kernel, frame)
    fields = engine, kernel, frame, width, levelled
    if kernel._has_features() and not native:
        return FeatureGram(*fields, features=features_of(kernel, frame))
    pairwise = NativeGram(*fields, formulas=kernel._formulas()) if native else TiledGram(*fields)
    if line := _line(engine, kernel, frame, _fewest("sorted", native)):
        return SortedGram(*fields, line=line)
    if _takes_waves(engine, kernel, frame, _fewest("waves", native)):
        return WaveGram(*fields, sigma=kernel._terms()[0].scale, pairwise=pairwise)
    return pairwise


def bind_widths(engine: Engine, kernel: Any, sigmas: Array, frame: Frame) -> Widths:
    """The way to sum a radial kernel at many bandwidths, in one pass over the distances."""
    terms = [kernel._terms()[0]._replace(scale=sigma) for sigma in sigmas]
    return _sharing_distances(engine, kernel, [[terms]], frame)


def is_native(engine: Engine, kernel: AbstractKernel) -> bool:
    """Whether native code sums this kernel's pairs. If it must and cannot, this raises."""
    if engine.backend == "native":
        check_servable(kernel)
        return True
    wanted = engine.backend == "auto" and engine.tile_size is None and not kernel._has_features()
    on_cpu = jax.default_backend() == "cpu"
    return wanted and on_cpu and bool(_native.width()) and kernel._formulas() is not None


def for_batches(engine: Engine, rows: int) -> Engine:
    """The engine for a `vmap` over many problems of so many rows a side."""
    tiny = engine.backend == "auto" and rows < _FEWEST_IN_A_BATCH
    return dataclasses.replace(engine, backend="jax") if tiny else engine


def padded(engine: Engine, kernel: AbstractKernel, rows: Rows) -> Rows:
    """Concrete rows in one of a few lengths, for a program that will bind `kernel` to them."""
    if tracing():
        return rows
    if is_native(engine, kernel) and rows.unit is None:  # which skips the padding
        return lengthened(rows, padded_length(length(rows)))._replace(filled=np.int32(length(rows)))
    return lengthened(rows, bucket(length(rows), 8, 32))


def skipped_if(flag: Array, rows: Rows) -> Rows:
    """Rows whose sums are of no use if `flag`, so that a back end need not spend time on them."""
    filled = length(rows) if rows.filled is None else rows.filled
    return rows._replace(filled=xp.where(flag, 1, filled))


class _Family(NamedTuple):
    """Kernels, which are summed in sets that share their work."""

    engine: Engine
    kernels: Sequence[AbstractKernel]
    frame: Frame

    def tables(self, points: Array, parts: Parts) -> Tables:
        return self._by_sets(self.engine, lambda grams: grams.tables(points, parts))

    def quadratic(self, points: Array, design: Labelling) -> Quadratic:
        if self.engine.backend == "native":
            raise unserved("the sums of a test whose rows fill no bundles")
        engine = dataclasses.replace(self.engine, backend="jax")
        return self._by_sets(engine, lambda grams: grams.quadratic(points, design))

    def takes_all_pairs(self, by_units: bool) -> bool:
        quick = (FeatureMaps,) if by_units else (FeatureMaps, SortedGram)
        sets = _sets(self.engine, self.kernels, self.frame)
        return not all(isinstance(grams, quick) for _, grams in sets)

    def _by_sets(self, engine: Engine, sums: Callable[[Grams], Any]) -> Any:
        sets = _sets(engine, self.kernels, self.frame)
        order = np.argsort([i for places, _ in sets for i in places])
        found = joined([sums(grams) for _, grams in sets])
        return found if (np.diff(order) > 0).all() else at(found, order)


def _sets(
    engine: Engine, kernels: Sequence[AbstractKernel], frame: Frame
) -> list[tuple[list[int], Grams]]:
    """Each with its members' places in the family."""
    by_metric: dict[Any, dict[str, dict[int, Term]]] = {}
    by_form: dict[Any, dict[int, Features]] = {}
    sets: list[tuple[list[int], Grams]] = []
    for i, kernel in enumerate(kernels):
        if len(kernels) > 1 and (term := only_term(kernel)) and term.shares_distances:
            by_metric.setdefault(term.metric, {}).setdefault(term.profile, {})[i] = term
        elif isinstance(gram := bind(engine, kernel, frame), FeatureGram):
            leaves, structure = jax.tree.flatten(gram.features)
            form = gram.width, structure, *map(np.shape, leaves)
            by_form.setdefault(form, {})[i] = gram.features
        else:
            sets.append(([i], gram.pairwise if isinstance(gram, WaveGram) else gram))
    if groups := [list(by_profile.values()) for by_profile in by_metric.values()]:
        places = [i for group in groups for terms in group for i in terms]
        classes = [[list(terms.values()) for terms in group] for group in groups]
        sets.append((places, _sharing_distances(engine, kernels[places[0]], classes, frame)))
    for form, maps in by_form.items():
        sets.append((list(maps), FeatureMaps(engine, form[0], list(maps.values()))))
    return sets


def _sharing_distances(
    engine: Engine, like: AbstractKernel, classes: list[list[list[Term]]], frame: Frame
) -> NativeFamily | TiledFamilies:
    """For radial terms, by their metric and then by their profile. `like` has one of them."""
    width = padded_width(frame.probe.shape[1])
    wide = _wide_frame(frame, width)
    stacks = [[levelled(terms, wide) for terms in group] for group in classes]
    if is_native(engine, like):
        flat = [stack for group in stacks for stack in group]
        terms = [at(stack, i) for stack in flat for i in range(len(stack.scale))]
        return NativeFamily(engine, like, wide, width, True, [Formula(None, terms)])
    families = [family(group, wide) for group in stacks]
    return TiledFamilies(engine, lambda points: lay_out(extended(points, width, 1)), families)


def _fewest(back_end: str, native: bool) -> int:
    if not native:
        return _FEWEST_BESIDE_TILES[back_end]
    return _FEWEST_WHEN_TRACED if tracing() else _FEWEST_BESIDE_NATIVE


def _few_columns(engine: Engine, kernel: Any, frame: Frame, most: int, rows: int) -> Term | None:
    """The kernel's one term, if its rows are many, narrow and on one device."""
    if engine.axis_name is not None or engine.backend == "native" or frame.size < rows:
        return None
    return only_term(kernel) if frame.probe.shape[1] <= most else None


def _line(engine: Engine, kernel: AbstractKernel, frame: Frame, fewest: int) -> Line | None:
    term = _few_columns(engine, kernel, frame, 1, fewest)
    return None if term is None else line_of(term)


def _takes_waves(engine: Engine, kernel: AbstractKernel, frame: Frame, fewest: int) -> bool:
    term = _few_columns(engine, kernel, frame, 3, fewest)
    if term is None or term.profile != "gaussian" or frame.probe.dtype != np.float32:
        return False
    return bool(affordable(frame.size, frame.probe.shape[1]))


def _widened(kernel: AbstractKernel, frame: Frame) -> tuple[Any, Frame, int | None]:
    """Kernel and frame for rows that are padded with columns of zeros, if the kernel allows it."""
    columns = frame.probe.shape[-1]
    wide = kernel._widened(columns, width := padded_width(columns))
    return (kernel, frame, None) if wide is None else (wide, _wide_frame(frame, width), width)


def _wide_frame(frame: Frame, width: int) -> Frame:
    return Frame(extended(frame.probe, width, 1), frame.rows, frame.size)
