"""The one place that chooses how a kernel is summed: over its pairs, or by a shortcut."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd._arrays import at, joined, stacked, tracing, xp
from jmmd._designs.selection import capacity, count, take
from jmmd._designs.units import Parts, kept_rows
from jmmd._devices import Engine, num_devices
from jmmd._engine.gram import Gram, unserved
from jmmd._engine.labellings import Grams, Labelling, Quadratic, Tables
from jmmd._engine.members import Members
from jmmd._engine.ops import cpu, operand_length
from jmmd._engine.projection import Features, features_of
from jmmd._engine.shortcuts.features import FeatureGram, FeatureMaps, FeatureSummand
from jmmd._engine.shortcuts.sorted import SortedGram, line_of
from jmmd._engine.shortcuts.waves import WaveGram, affordable
from jmmd._engine.summand import Summand
from jmmd._formulas.family import levelled, only_term
from jmmd._formulas.interface import AbstractKernel
from jmmd._formulas.plans import Frame, probe_ranks
from jmmd._formulas.terms import Term
from jmmd._numerics import cast
from jmmd._samples.buckets import bucket, extended, padded_length, padded_width
from jmmd._samples.rows import Rows, length, lengthened
from jmmd._samples.sample import Sample
from jmmd._types import PyTree

# Pooled rows from which sorting and waves repay their compilation. Beside native code, that takes
# two calls on concrete rows, and a few more under a transformation, where they compile for longer.
_FEWEST_BESIDE_TILES = {"sorted": 4096, "waves": 1}
_FEWEST_BESIDE_NATIVE, _FEWEST_WHEN_TRACED = 2**15, 2**16
_FEWEST_IN_A_BATCH = 8  # rows a side; with fewer, native code's vectors are mostly padding


def frame_of(engine: Engine, *samples: Sample, all_pairs: bool = False) -> Frame:
    """Where these samples' rows lie. With `all_pairs`, only `mmd2` or a test will sum them."""
    first = samples[0]
    if first.weights is not None:
        first = first._replace(mask=kept_rows(first))
    probe = take(engine, [first], probe_ranks(count(engine, first))).points
    rows = () if tracing() else tuple(sample.points for sample in samples)
    equal = all(s.mask is None and s.weights is None and s.groups is None for s in samples)
    size = capacity(engine, *samples) if all_pairs else 0
    return Frame(probe, rows, size, equal_weights=equal)


def bind(
    engine: Engine,
    kernel: AbstractKernel,
    frame: Frame,
    levelled: bool = True,
    checks_input: bool = False,
) -> Gram:
    """The way to sum a kernel over the rows of `frame`.

    Unless `levelled`, sums are of the kernel's own values. `checks_input` asks that the sums check
    traced rows and parameters in their own pass, and the summand says whether they will.
    """
    kernel = cast(kernel, frame.probe.dtype)
    if engine.backend == "native" and kernel._formulas() is None:
        raise unserved(f"this {type(kernel).__name__} kernel")
    kernel, frame, width = _widened(kernel, frame)
    fields = engine, kernel, frame, width, levelled
    if kernel._has_features() and engine.backend != "native":
        return FeatureGram(FeatureSummand(*fields, features=features_of(kernel, frame)))
    term = _term_on_few_columns(engine, kernel, frame, "sorted", most_columns=1)
    if term and (line := line_of(term)):
        return SortedGram(Summand(*fields), line)
    term = _term_on_few_columns(engine, kernel, frame, "waves", most_columns=3)
    if term and _suits_waves(term, frame):
        return WaveGram(Summand(*fields), term.scale)
    checks = checks_input and tracing() and num_devices(engine) == 1 and bool(kernel._terms())
    return Gram(Summand(*fields, checks_input=checks))


def bind_many(engine: Engine, kernels: Sequence[AbstractKernel], frame: Frame) -> "KernelSets":
    """The way to sum several kernels under the labellings of one test."""
    return KernelSets(engine, cast(kernels, frame.probe.dtype), frame)


def bind_widths(engine: Engine, term: Term, sigmas: Array, frame: Frame) -> Members:
    """The way to sum a radial term at many bandwidths, in one pass over the distances."""
    frame = _wide_frame(frame, padded_width(frame.probe.shape[1]))
    stack = term._replace(scale=sigmas, shape=xp.full_like(sigmas, term.shape))
    return Members(engine, frame, [[levelled(stack, frame)]])


def bind_anchors(engine: Engine, kernel: AbstractKernel, anchors: Array, weights: Array) -> Partial:
    """The function from a tile of rows to their sums of k over a few anchors, for many weights.

    Its frame holds no rows, so one program serves every bandwidth and all data.
    """
    frame = Frame(frame_of(engine, Sample(anchors)).probe)
    rows = lengthened(Rows(anchors, weights), padded_length(len(anchors), 1, 64))
    return bind(engine, kernel, frame, levelled=False).against(rows.data, rows.weight)


def for_batches(engine: Engine, rows: int) -> Engine:
    """The engine for a `vmap` over many problems of so many rows a side."""
    tiny = engine.backend == "auto" and rows < _FEWEST_IN_A_BATCH
    return dataclasses.replace(engine, backend="jax") if tiny else engine


def padded_for_sums(engine: Engine, kernel: AbstractKernel, rows: Rows) -> Rows:
    """Concrete rows in one of a few lengths, for a program that will bind `kernel` to them."""
    if tracing():
        return rows
    if not kernel._has_features() and rows.unit is None:  # the operations skip the padding
        padded = lengthened(rows, operand_length(length(rows)))
        return padded._replace(filled=np.int32(length(rows)))
    return lengthened(rows, bucket(length(rows), 8, 32))


def skipped_if(flag: Array, rows: Rows) -> Rows:
    """Rows whose sums are of no use if `flag`, so that a platform need not spend time on them."""
    filled = length(rows) if rows.filled is None else rows.filled
    return rows._replace(filled=xp.where(flag, 1, filled))


class KernelSets(NamedTuple):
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
        """Whether any of the kernels has no shortcut, for a design with or without units."""
        quick = (FeatureMaps,) if by_units else (FeatureMaps, SortedGram)
        sets = _sets(self.engine, self.kernels, self.frame)
        return not all(isinstance(grams, quick) for _, grams in sets)

    def _by_sets(self, engine: Engine, sums: Callable[[Grams], PyTree]) -> PyTree:
        sets = _sets(engine, self.kernels, self.frame)
        order = np.argsort([i for places, _ in sets for i in places])
        by_set = joined([sums(grams) for _, grams in sets])
        return by_set if (np.diff(order) > 0).all() else at(by_set, order)


def _sets(
    engine: Engine, kernels: Sequence[AbstractKernel], frame: Frame
) -> list[tuple[list[int], Grams]]:
    """The sets of kernels that share their work, each with its members' places in `kernels`."""
    by_metric: dict[Hashable, dict[str, dict[int, Term]]] = {}
    by_form: dict[tuple[PyTree, ...], dict[int, Features]] = {}
    sets: list[tuple[list[int], Grams]] = []
    for i, kernel in enumerate(kernels):
        if len(kernels) > 1 and (term := only_term(kernel)) and term.shares_distances:
            by_metric.setdefault(term.metric, {}).setdefault(term.profile, {})[i] = term
        elif isinstance(gram := bind(engine, kernel, frame), FeatureGram):
            leaves, structure = jax.tree.flatten(gram.features)
            form = gram.summand.width, structure, *map(np.shape, leaves)
            by_form.setdefault(form, {})[i] = gram.features
        else:
            sets.append(([i], gram))
    if by_metric:
        groups = [list(by_profile.values()) for by_profile in by_metric.values()]
        places = [i for group in groups for terms in group for i in terms]
        wide = _wide_frame(frame, padded_width(frame.probe.shape[1]))
        stacks = [[levelled(stacked(terms.values()), wide) for terms in group] for group in groups]
        sets.append((places, Members(engine, wide, stacks)))
    for (width, *_), maps in by_form.items():
        sets.append((list(maps), FeatureMaps(engine, width, list(maps.values()))))
    return sets


def _fewest_rows(engine: Engine, shortcut: str) -> int:
    if not cpu.is_default(engine):
        return _FEWEST_BESIDE_TILES[shortcut]
    return _FEWEST_WHEN_TRACED if tracing() else _FEWEST_BESIDE_NATIVE


def _term_on_few_columns(
    engine: Engine, kernel: AbstractKernel, frame: Frame, shortcut: str, most_columns: int
) -> Term | None:
    """The kernel's one term, if its rows are many, narrow and on one device."""
    too_few = frame.size < _fewest_rows(engine, shortcut)
    if too_few or engine.axis_name is not None or engine.backend == "native":
        return None
    return only_term(kernel) if frame.probe.shape[1] <= most_columns else None


def _suits_waves(term: Term, frame: Frame) -> bool:
    """Whether waves can sum the term, and more quickly than its pairs."""
    if term.profile != "gaussian" or frame.probe.dtype != np.float32:
        return False
    return bool(affordable(frame.size, frame.probe.shape[1]))


def _widened(kernel: AbstractKernel, frame: Frame) -> tuple[AbstractKernel, Frame, int | None]:
    """Kernel and frame for rows that are padded with columns of zeros, if the kernel allows it."""
    columns = frame.probe.shape[-1]
    width = padded_width(columns)
    wide = kernel._widened(columns, width)
    return (kernel, frame, None) if wide is None else (wide, _wide_frame(frame, width), width)


def _wide_frame(frame: Frame, width: int) -> Frame:
    return dataclasses.replace(frame, probe=extended(frame.probe, width, 1))
