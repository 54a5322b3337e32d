"""A score for each row, from witnesses that were fitted without it.

Units are dealt into four folds, and a model is fitted to each two of them. A row's score is the
mean of the three models that lack its fold. How to blend a model's witnesses, and where to cut the
score, is learned from what those three say of the other rows that they lack. So whether a row
is past its cut owes nothing to its label. The score that is reported also has the row's `novelty`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from jmmd import _random
from jmmd._arrays import add_by, in_turn, joined, scan, top, xp
from jmmd._designs.selection import random_rows, subsample, take
from jmmd._devices import Engine, local
from jmmd._effect.dictionary import Dictionary, dictionary
from jmmd._effect.novelty import NoveltyCues, novelty, novelty_cues, novelty_share
from jmmd._effect.shares import SampleWeights, least_gap
from jmmd._engine.choose import bind_anchors
from jmmd._engine.rows import over_rows
from jmmd._engine.sums import Sums
from jmmd._hypothesis.columns import RANK_ROWS
from jmmd._hypothesis.members import scaling
from jmmd._kernels.radial import RBF
from jmmd._numerics import quotient
from jmmd._samples import Sample
from jmmd._samples.buckets import extended, padded_width
from jmmd._samples.rows import Rows
from jmmd._scales import GRID_ROWS, Grid, bandwidths

FOLDS = 4
# For each model and fold, whether it is fitted to that fold.
_FITTED = np.array(
    [[f in two for f in range(FOLDS)] for two in itertools.combinations(range(FOLDS), 2)]
)
_FIT_ROWS, _FIT_ENTRIES = 8192, 2**24  # of each sample, and of their features
_ANCHORS, _ANCHOR_BUDGET = (64, 2048), 2**27  # of each sample; and times all rows
_GRID = Grid(4, reach=0.5)
_PICKED = 256  # features in a model
# The ridge of a feature is 1 / (gain (z² - hurdle log(features))): for many effects, and for few.
_PRIORS = (0.03, 0.15), (0.3, 1.4)
_PRIOR_ROWS = 1.0  # that a local witness is shrunk by
_CUTS = 64
_ROUNDING = 2.0**-20  # of a score


class TrainingRows(NamedTuple):
    """Rows that models are fitted to, the same on every device."""

    points: Array
    weight: Array
    in_y: Array
    slice: Array

    @property
    def fold(self) -> Array:
        return self.slice % FOLDS

    def balanced(self, folds: Array) -> Array:
        """Weights for the rows of some folds, which add up to 1/2 in either sample."""
        weight = self.weight * xp.asarray(folds)[self.fold]
        x, y = (
            quotient(weight * in_sample, xp.sum(weight * in_sample))
            for in_sample in (self.in_y, ~self.in_y)
        )
        return (x + y) / 2

    @property
    def target(self) -> Array:
        return (2 * self.in_y - 1).astype(self.weight.dtype)


class Witnesses(NamedTuple):
    """Each model's estimates of (q - p) / (q + p), where p and q are the densities of x and y."""

    features: Dictionary
    slopes: Array
    intercepts: Array
    embeddings: list[Partial]  # at each bandwidth, the mean embeddings' difference and their sum
    prior: Array

    def __call__(self, rows: Array) -> Array:
        """`(rows, models, kinds)`."""
        linear = self.features(rows) @ self.slopes + self.intercepts
        kinds = [linear.reshape(len(rows), len(_FITTED), -1)]
        for embedding in self.embeddings:
            gap, density = xp.split(embedding(rows), 2, axis=1)
            kinds.append(quotient(gap, density + self.prior)[..., None])
        return xp.concatenate(kinds, axis=2)


def cross_fitted_scores(
    engine: Engine, key: Array, x: Sample, y: Sample, rows: int
) -> tuple[Array, Array]:
    """The score of this device's rows of x and then y, and whether each is past its fold's cut.

    The samples have weights, and their slices as `strata`. `rows` is their length before padding.
    """
    head_key, *keys = _random.split(key, 3)
    head = subsample(engine, head_key, [s._replace(weights=None) for s in (x, y)], RANK_ROWS)
    scaled, columns, _ = scaling(engine, head, [x, y])
    x, y, head = (s._replace(points=scaled(s.points)) for s in (x, y, head))
    width = padded_width(x.points.shape[1])
    features = dictionary(columns, width)
    near = take(local(engine), [head], np.arange(min(GRID_ROWS, len(head.points))))
    near = near._replace(mask=xp.arange(len(near.points)) < columns.size)
    sigmas = bandwidths(engine, _GRID, near, [x, y], 0.01)

    size = int(np.clip(_FIT_ENTRIES // features.size, _ANCHORS[0], _FIT_ROWS))
    fit = _drawn(engine, keys, x, y, size)
    anchors = _drawn(engine, keys, x, y, min(size, int(np.clip(_ANCHOR_BUDGET // rows, *_ANCHORS))))
    points, slices = xp.concatenate([x.points, y.points]), xp.concatenate([x.strata, y.strata])
    wide, here = extended(fit.points, width, 1), local(engine)
    slopes, intercepts = _ridges(fit, features(wide))
    witnesses = Witnesses(features, slopes, intercepts, *_embeddings(here, anchors, sigmas))
    placed = Sample(anchors.points)._replace(weights=anchors.weight, strata=anchors.slice)
    cues_of = novelty_cues(here, near, placed, anchors.in_y, width)
    visit = Partial(_each_model, witnesses, cues_of)
    fit_witnesses, fit_cues = over_rows(here, visit, Rows((wide, fit.slice), None)).a
    blends, offsets, cuts = in_turn(
        lambda fold: _blend(fit, fit_witnesses, fold), xp.arange(FOLDS), FOLDS
    )
    shares = xp.asarray(~_FITTED.T / (FOLDS - 1), points.dtype)[..., None] * blends[:, None]
    visit = Partial(_blended, witnesses, cues_of, shares)
    scores, cues = over_rows(here, visit, Rows((extended(points, width, 1), slices), None)).a
    scores = _rounded(scores + offsets[slices % FOLDS])
    new = novelty(cues, fit_cues, fit.weight > 0)
    share = novelty_share(engine, x.weights, y.weights, new, scores)
    return _rounded(scores + share * new), scores > cuts[slices % FOLDS]


def _rounded(scores: Array) -> Array:
    return xp.round(scores / _ROUNDING) * _ROUNDING


def _each_model(witnesses: Witnesses, cues_of: NoveltyCues, rows: Rows) -> Sums:
    points, slices = rows.data
    return Sums(None, (witnesses(points), cues_of(points, slices)))


def _blended(witnesses: Witnesses, cues_of: NoveltyCues, shares: Array, rows: Rows) -> Sums:
    _, slices = rows.data
    by_model, cues = _each_model(witnesses, cues_of, rows).a
    return Sums(None, (xp.sum(by_model * shares[slices % FOLDS], axis=(1, 2)), cues))


def _drawn(engine: Engine, keys: Sequence[Array], x: Sample, y: Sample, size: int) -> TrainingRows:
    """At most `size` random rows of each sample."""

    def of(key: Array, sample: Sample, in_y: bool) -> TrainingRows:
        rows = random_rows(engine, key, [sample], size)
        return TrainingRows(
            rows.points, rows.weights * rows.mask, xp.full(len(rows.mask), in_y), rows.strata
        )

    return joined([of(keys[0], x, False), of(keys[1], y, True)])


def _ridges(fit: TrainingRows, features: Array) -> tuple[Array, Array]:
    """Least squares on the features that differ most, each shrunk by how clearly it does."""
    real = (fit.weight > 0)[:, None]
    varies = xp.any(real & (features != features[fit.weight.argmax()]), axis=0)
    mean = xp.mean(features, axis=0, where=real)
    scale = varies * quotient(1, xp.std(features, axis=0, where=real))
    features, chance = (features - mean) * scale, xp.log(1 + varies.sum()).astype(mean.dtype)

    def model(folds: Array) -> tuple[Array, Array]:
        weight = fit.balanced(folds)
        gap = (weight * fit.target) @ features
        picked = top(abs(gap), min(_PICKED, len(gap)))
        centre = weight @ features
        rows = features[:, picked] - centre[picked]
        covariance = (rows.T * weight) @ rows
        squared_z = quotient(gap[picked] ** 2, weight @ weight)
        fits = []
        for gain, hurdle in _PRIORS:
            prior = xp.sqrt(gain * xp.maximum(squared_z - hurdle * chance, 0))
            system = prior[:, None] * covariance * prior + xp.eye(len(prior), dtype=prior.dtype)
            fits.append(prior * xp.linalg.solve(system, prior * gap[picked]))
        slopes = xp.stack([add_by(slope, picked, len(gap)) for slope in fits])
        return slopes * scale, -slopes @ (centre + mean * scale)

    slopes, intercepts = in_turn(model, _FITTED, len(_FITTED))
    return slopes.reshape(-1, len(mean)).T, intercepts.ravel()


def _embeddings(
    engine: Engine, anchors: TrainingRows, sigmas: Array
) -> tuple[list[Partial], Array]:
    weights = xp.stack([anchors.balanced(folds) for folds in _FITTED], axis=1)
    columns = xp.concatenate([weights * anchors.target[:, None], weights], axis=1)
    embeddings = [bind_anchors(engine, RBF(sigma), anchors.points, columns) for sigma in sigmas]
    return embeddings, _PRIOR_ROWS * xp.sum(weights**2, axis=0)


def _blend(fit: TrainingRows, witnesses: Array, fold: Array) -> tuple[Array, Array, Array]:
    """One fold's non-negative least squares weights for the kinds of witness, offset and cut."""
    lacks = xp.asarray(~_FITTED.T)
    held_out = xp.sum(witnesses * (lacks[fold] & lacks[fit.fold])[..., None], axis=1)
    weight = fit.balanced(xp.arange(FOLDS) != fold)
    centre = weight @ held_out
    held_out = held_out - centre
    covariance, gap = (held_out.T * weight) @ held_out, (weight * fit.target) @ held_out

    def descend(blend: Array, kind: Array) -> tuple[Array, None]:
        step = quotient(gap[kind] - covariance[kind] @ blend, covariance[kind, kind] + _ROUNDING)
        return xp.maximum(blend + step * (xp.arange(len(gap)) == kind), 0), None

    kinds = xp.arange(20 * len(gap)) % len(gap)  # twenty sweeps of coordinate descent
    blend, _ = scan(descend, xp.zeros_like(gap), kinds, len(kinds))
    scores = held_out @ blend
    low, high = (sign * xp.max(sign * scores * (weight > 0)) for sign in (-1, 1))
    cuts = low + (high - low) * np.linspace(0, 1, _CUTS, dtype=low.dtype)
    # Soft edges favour a cut in the middle of a gap.
    flags = xp.clip(0.5 + quotient(scores[:, None] - cuts, (high - low) * (8 / _CUTS)), 0, 1)
    x, y = 2 * weight * ~fit.in_y, 2 * weight * fit.in_y
    sides = SampleWeights(x, y, 1 / (x @ x), 1 / (y @ y))
    return blend, -centre @ blend, cuts[xp.argmax(least_gap(sides, x @ flags, y @ flags, 2))]
