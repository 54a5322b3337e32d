"""Watching a stream for a change from a reference."""

import dataclasses
import math
import warnings
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmmd import _random
from jmmd._arrays import at, jax_settings, on_host, xp
from jmmd._call import Call
from jmmd._checks import check_count, check_key, keyed
from jmmd._designs.selection import subsample
from jmmd._devices import Engine
from jmmd._formulas.plans import Frame
from jmmd._hypothesis.columns import RANK_ROWS, Ranks, ranks_among
from jmmd._hypothesis.members import check_columns
from jmmd._kernels.base import Kernel
from jmmd._kernels.features import RandomFeatures, random_features
from jmmd._kernels.radial import RBF
from jmmd._pytree import STATIC, Frozen, is_traced
from jmmd._samples.buckets import extended, pad, padded_length
from jmmd._samples.precision import check_not_blurred, loses_digits, without_masked
from jmmd._samples.sample import Sample, SampleLike
from jmmd._samples.validate import Names, validate
from jmmd._scales import sorted_columns
from jmmd._streaming import charts
from jmmd._streaming.absences import Classes, rare_classes
from jmmd._streaming.batches import (
    agreed_names,
    checked_batch,
    checked_rows,
    from_origin,
    host_zeros,
    most_dependent,
    origin_for,
    rounded,
)
from jmmd._types import MaybeNone, PyTree, SomeKernel

_SHORTEST_RUN, _LONGEST_RUN = 50, 10**7  # the limits on `false_alarm_rows`
_REFERENCE_ROWS = 16384  # that are used, at most
_WAVES = 64  # random features of the RBF kernel
_HISTORY = 1024  # rows among which the start of a change is sought, and that are taken at once
_LAST = 2**31 - 1  # the row at which counting stops
_ALONE = 100  # rows from which a batch that follows an alarm is scored on its own


class MonitorInfo(Frozen):
    """What a `Monitor` has seen. Rows count from 0, without masked ones, since the last reset.

    Attributes:
        alarm: Whether a change was found, in this batch or an earlier one.
        alarm_row: The row at which it was found, or -1.
        change_row: An estimate of the first changed row, or -1.
        score: The highest in this batch. Past 1 is an alarm. After an alarm, a batch of 100 rows or
            more is scored on its own. NaN if a traced batch was bad, which is then passed over.
        feature_scores: How far each column was from the reference when the score was highest, in
            standard errors. Chance gives up to about 4. A batch that passes 1 on its own gives
            its own columns.
    """

    alarm: Array
    alarm_row: Array
    change_row: Array
    score: Array
    feature_scores: Array


class Sensor(Frozen):
    """The fixed part of a monitor, which turns rows into features and their means into scores."""

    ranks: tuple[Array, Array, Array]  # the fields of `Ranks`, which `save` takes as a tuple
    waves: RandomFeatures
    standard: tuple[Array, Array, Array]  # the fields of `charts.Standard`
    rates: Array  # of the running means
    low: Array  # for each rate and statistic, the value that scores 0
    high: Array  # and the value that scores 1, past which there is an alarm
    classes: tuple[Array, ...] | MaybeNone = None  # the fields of `Classes`; old files may lack it

    @property
    def columns(self) -> int:
        return len(Ranks(*self.ranks).ordered)

    def scores(self, means: Array) -> Array:
        return (charts.statistics(means, self.columns) - self.low) / (self.high - self.low)


class Watch(Frozen):
    """What changes from row to row."""

    rows: Array
    means: Array
    peak: Array  # the highest score
    at_peak: Array  # the means then
    history: Array  # a ring of the features of the last rows, up to the alarm
    alarm_row: Array
    change_row: Array
    absences: Array | MaybeNone = None  # the sums of `Classes`
    absences_at_peak: Array | MaybeNone = None


class Monitor(Frozen):
    """The state that `monitor` makes: a pytree whose methods return a new one."""

    _sensor: Sensor
    _watch: Watch
    _origin: np.ndarray
    _columns: Names = dataclasses.field(metadata=STATIC)

    @jax_settings()
    def update(self, batch: SampleLike) -> tuple[Self, MonitorInfo]:
        """The state after these `(rows, features)`, in order, and a `MonitorInfo`."""
        if batch is None:
            raise TypeError("batch is None. Give (rows, features), or a single row.")
        sample = checked_rows("batch", batch, self._origin.shape[1])
        agreed_names("batch", sample._columns, self._columns)
        rows = rounded(from_origin(sample, self._origin), self._origin.dtype)
        size = padded_length(max(len(rows.points), 1), 2)
        watch, info = _watched(self._sensor, self._watch, pad(rows, size))
        return self._replace(_watch=watch), info

    def reset(self) -> Self:
        """The state that has seen no rows, with the same reference and threshold."""
        return self._replace(_watch=_fresh(self._sensor))


@keyed
def monitor(
    key: Array,
    reference: SampleLike,
    *,
    false_alarm_rows: int = 10_000,
    engine: Engine | None = None,
) -> Monitor:
    """Start watching a stream of independent rows for a change from `reference`.

        mean ← mean + rate (φ(row) - mean φ(reference) - mean),  for rate = 1/4, 1/8, ...

    φ holds features of each column's ranks and random features of an RBF kernel on them, so no
    unit matters. There is an alarm when the means at any rate grow too large, or a rare value
    stays away too long. The threshold comes from simulated streams. A batch's rows are taken in
    parallel, and the alarm does not depend on how the stream is cut into batches.

    Args:
        key: A JAX random key.
        reference: Rows from before any change: at least 100 log10(false_alarm_rows) of them. More
            let it see smaller changes, up to 16,384.
        false_alarm_rows: If nothing changes, the mean number of rows to an alarm is between one
            and about three times this.
        engine: Where the reference's rows are.

    Returns:
        A `Monitor`. There is a warning if the reference's neighbouring rows are alike.

    Examples:
        >>> reference, rows = np.random.default_rng(0).normal(size=(2, 500, 3))
        >>> rows[300:, 1] += 3
        >>> state, info = jmmd.monitor(jax.random.key(0), reference).update(rows)
        >>> print(info.alarm, info.change_row, info.alarm_row, info.feature_scores.argmax())
        True 300 305 1

    References:
        Cobb, Van Looveren and Klaise (2022), Sequential Multivariate Change Detection with
        Calibrated and Memoryless False Detection Rates.
    """
    state, sample = started(key, reference, false_alarm_rows, engine=engine)
    if all(map(on_host, jax.tree.leaves(sample))):
        with jax.core.eval_context():
            column = most_dependent([np.asarray(without_masked(sample).points, float)])
        if column is not None:
            name = state._columns[column] if state._columns else column
            warnings.warn(
                f"Neighbouring rows of the reference are alike, most of all in column {name!r}. "
                "Unless they were only sorted, false alarms can come far too often: take out "
                "trends and seasons, or keep rows that lie far apart.",
                stacklevel=3,
            )
    return state


def started(
    key: Array,
    reference: SampleLike,
    false_alarm_rows: int,
    sharers: int = 1,
    engine: Engine | None = None,
) -> tuple[Monitor, Sample]:
    """A new monitor, and its checked reference. It gets 1 / `sharers` of the false alarms."""
    runs = check_count(false_alarm_rows, "false_alarm_rows", _SHORTEST_RUN)
    if runs > _LONGEST_RUN:
        raise ValueError(
            f"false_alarm_rows can be at most {_LONGEST_RUN:,}. Monitor a sample of the rows."
        )
    fewest = math.ceil(100 * math.log10(runs))
    remedy = "Give it more, or lower false_alarm_rows."
    (validated,) = validate({"reference": reference}, min_rows=fewest, remedy=remedy, designs=())
    check_columns(validated.points.shape[1], "a network's embedding")
    sample = checked_batch("reference", validated, validated.points.shape[1:])
    origin = origin_for(sample)
    rows = from_origin(sample, origin)
    if loses_digits(sample.points) and not is_traced(sample.mask):
        check_not_blurred([rows], "a monitor keeps its reference in float32")
    call = Call({"reference": rounded(rows, origin.dtype)}, kept=True)
    size = min(call.rows[0], _REFERENCE_ROWS)
    ranks, waves, *other_fields = call.run(
        _fitted, engine, check_key(key), size=size, runs=sharers * runs, fewest=fewest
    )
    sensor = Sensor(ranks, RandomFeatures(*waves), *other_fields)
    return Monitor(sensor, _fresh(sensor), origin, validated._columns), sample


def _fitted(
    engine: Engine, key: Array, reference: Sample, size: int, runs: int, fewest: int
) -> tuple[PyTree, ...]:
    """The fields of a `Sensor`, in order, from `size` rows of the reference."""
    row_key, wave_key, stream_key = _random.split(key, 3)
    columns = reference.points.shape[1]
    rows = subsample(engine, row_key, [reference], size)
    head = jax.tree.map(lambda values: values[:RANK_ROWS], rows)
    ranks, count = ranks_among(sorted_columns(head), head.mask.sum()), rows.mask.sum()
    kernel = RBF(columns**0.5)
    waves: SomeKernel = random_features(wave_key, kernel, dim=columns, num_features=_WAVES)
    rates = xp.asarray(charts.rates_for(size), rows.points.dtype)
    features = xp.asarray(_raw_features(ranks, waves, rows.points), rates.dtype)
    standard = tuple(charts.standard(features, (rows.mask / count).astype(rates.dtype)))
    low, high = charts.calibrated(stream_key, features, count, rates, columns, runs)
    return (
        tuple(ranks),
        (waves.kernel, waves.frequencies),
        standard,
        rates,
        low,
        xp.where(count >= fewest, high, np.nan),
        tuple(rare_classes(rows, ranks, head.mask.sum(), runs)),
    )


def _raw_features(ranks: Ranks, waves: Kernel, rows: Array) -> Array:
    """Each column's `charts.KINDS` of feature, and random features of all the normal scores."""
    cells, _ = ranks(rows)  # the last axis has the normal score, its square, and then cosines
    scores = cells[..., 0]
    joint = waves._features(Frame(xp.zeros_like(scores[:1])))(scores) * (_WAVES / 2) ** 0.5
    return xp.concatenate([scores, abs(scores), cells[..., 3], cells[..., 4], joint], axis=1)


def _fresh(sensor: Sensor) -> Watch:
    """The watch that has seen no rows."""
    width, dtype = charts.Standard(*sensor.standard).centre.shape[-1], sensor.low.dtype
    means = host_zeros(len(sensor.rates), width).astype(dtype)
    no_rows = host_zeros().astype(np.int32)
    absences = sensor.classes and np.zeros(Classes(*sensor.classes).column.shape[-1], dtype)
    return Watch(
        rows=no_rows,
        means=means,
        peak=host_zeros().astype(dtype),
        at_peak=means,
        history=host_zeros(_HISTORY, width).astype(dtype),
        alarm_row=no_rows - 1,
        change_row=no_rows - 1,
        absences=absences,
        absences_at_peak=absences,
    )


@jax.jit
@jax_settings()
def _watched(sensor: Sensor, watch: Watch, batch: Sample) -> tuple[Watch, MonitorInfo]:
    """`Monitor.update` of a padded batch, which is taken in chunks with its real rows first."""
    sound = jnp.all(jnp.isfinite(batch.points) | ~batch.mask[:, None])
    kept = batch.mask & sound
    count, alarmed = kept.sum(), watch.alarm_row >= 0
    # A long batch after an alarm starts afresh, or the old change would be found again in it.
    means, absences, peak = jax.tree.map(
        lambda value, afresh: jnp.where(alarmed & (count >= _ALONE), afresh, value),
        (watch.means, watch.absences, watch.peak),
        (0, sensor.classes and 0, 1),
    )
    watch = watch._replace(means=means, absences=absences, peak=peak)
    run = min(len(kept), charts.RUN)
    size = min(-(-len(kept) // run) * run, _HISTORY)
    rows = jnp.nan_to_num(batch.points)[jnp.argsort(~kept, stable=True)]
    rows = extended(rows, -(-len(rows) // size) * size).reshape(-1, size, rows.shape[1])
    counts = (count - size * jnp.arange(len(rows))).clip(0, size).astype(np.int32)
    watch, scores = jax.lax.scan(lambda w, chunk: _taken(sensor, w, *chunk), watch, (rows, counts))
    is_new = (watch.alarm_row >= 0) & (watch.change_row < 0)
    start = jax.lax.cond(is_new, lambda: _start(sensor, watch), lambda: watch.change_row)
    columns = sensor.columns
    errors = watch.at_peak[:, : charts.KINDS * columns] * jnp.sqrt(2 / sensor.rates - 1)[:, None]
    by_column = abs(errors).reshape(-1, columns).max(axis=0)
    if sensor.classes:
        of_classes = jnp.sqrt(2 * watch.absences_at_peak)  # as standard errors
        by_column = by_column.at[Classes(*sensor.classes).column].max(of_classes)
    score = jnp.where(sound, scores.max(), np.nan)
    info = MonitorInfo(watch.alarm_row >= 0, watch.alarm_row, start, score, by_column)
    return watch._replace(change_row=start), info


def _taken(sensor: Sensor, watch: Watch, rows: Array, count: Array) -> tuple[Watch, Array]:
    """The watch after the first `count` of these rows, and their highest score."""
    raw = _raw_features(Ranks(*sensor.ranks), sensor.waves, rows)
    features = charts.Standard(*sensor.standard)(raw).astype(sensor.low.dtype)
    means = charts.running(features, sensor.rates, watch.means)
    absences: Array | MaybeNone = None
    places = jnp.arange(len(rows), dtype=np.int32)
    scores = sensor.scores(means).max(axis=(1, 2))
    if sensor.classes:
        classes = Classes(*sensor.classes)
        absences = classes.running(rows, watch.absences)
        scores = jnp.maximum(scores, absences.max(axis=1) / classes.threshold)
    scores = (places < count) * jnp.maximum(scores, 0)
    first, best = (scores > 1).argmax(), scores.argmax()
    quiet = watch.alarm_row < 0
    raised = quiet & (scores[first] > 1)
    numbers = watch.rows + places.clip(max=_LAST - watch.rows)  # of these rows in the stream
    change_row = watch.change_row
    if sensor.classes:
        vanished, since = _absent_since(classes, absences[first], numbers[first])
        change_row = jnp.where(raised & vanished, since, change_row)

    def picked(flag: Array, place: Array, otherwise: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = at((means, absences), place)
        return jax.tree.map(lambda new, old: jnp.where(flag, new, old), chosen, otherwise)

    last_means, last_absences = picked(count > 0, count - 1, (watch.means, watch.absences))
    earlier_peak = watch.at_peak, watch.absences_at_peak
    at_peak, absences_at_peak = picked(scores[best] > watch.peak, best, earlier_peak)
    stored = quiet & (places < jnp.where(raised, first + 1, count))
    slots = jnp.where(stored, numbers % _HISTORY, _HISTORY)  # a slot past the end is dropped
    return Watch(
        rows=watch.rows + jnp.minimum(count, _LAST - watch.rows),
        means=last_means,
        peak=jnp.maximum(scores[best], watch.peak),
        at_peak=at_peak,
        history=watch.history.at[slots].set(features, mode="drop"),
        alarm_row=jnp.where(raised, numbers[first], watch.alarm_row),
        change_row=change_row,
        absences=last_absences,
        absences_at_peak=absences_at_peak,
    ), scores[best]


def _absent_since(classes: Classes, sums: Array, row: Array) -> tuple[Array, Array]:
    """Whether a class has vanished by this row, and the row at which its sum began to climb."""
    absent = sums.argmax()
    climb = (sums[absent] / classes.gain[absent]).astype(np.int32)
    return sums[absent] > classes.threshold, jnp.maximum(row + 1 - climb, 0)


def _start(sensor: Sensor, watch: Watch) -> Array:
    """The row since which features have moved most clearly in the way that raised the alarm."""
    back, columns = jnp.arange(_HISTORY, dtype=np.int32), sensor.columns
    recent = watch.history[(watch.alarm_row - back) % _HISTORY]
    means = (sensor.rates[:, None] * (1 - sensor.rates[:, None]) ** back) @ recent
    scores = sensor.scores(means)
    rate, statistic = jnp.unravel_index(scores.argmax(), scores.shape)
    mean, groups = means[rate], charts.groups_of(columns, recent.shape[1])
    largest = jnp.arange(len(mean)) == abs(mean[: charts.KINDS * columns]).argmax()
    # For each of `charts.statistics`, the direction in which the features moved.
    ways = jnp.vstack([groups * mean, groups[1] * (groups[1] @ mean), largest * mean])
    gains = jnp.cumsum(recent @ ways[statistic]) / jnp.sqrt(back + 1)
    return watch.alarm_row - back[gains.argmax()]
