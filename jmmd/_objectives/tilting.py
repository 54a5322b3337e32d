"""Entropy balancing: the least change to some weights that gives features the means wanted."""

import numpy as np
from jax import Array

from jmmd._arrays import cond, scan, xp
from jmmd._numerics import log_sum_exp, quotient

_STEPS, _HALVINGS = 16, 12  # of Newton's method; of each step, among which the best is taken
# A feature's mean may miss by this much of its coefficient: at least, and for each feature per row.
_SLACK, _SLACK_PER_FEATURE = 0.005, 0.1
_TIED, _SETTLED = 1e-6, 1e-7  # costs; and the gain that a step promised
_WIDEST_SOLVED, _CONJUGATE_STEPS = 128, 24


def tilted(weights: Array, features: Array) -> Array:
    """The weights times exp(features @ c), for the c that brings the features' means near 0.

        c minimises log Σ weights exp(features @ c) + slack |c|² / 2

    The features should have spreads near 1, and every device must hold all rows. The slack keeps c
    finite where no weights reach the means, and keeps many features from using up the rows.
    """
    kept = weights > 0
    slack = _SLACK + _SLACK_PER_FEATURE * features.shape[1] / kept.sum().astype(weights.dtype)
    logs = xp.where(kept, xp.log(xp.where(kept, weights, 1)), -np.inf)
    lengths = (0.5 ** np.arange(_HALVINGS)).astype(weights.dtype)

    def weights_at(coefficients: Array) -> Array:
        logits = logs + features @ coefficients
        unscaled = xp.exp(logits - logits.max())
        return unscaled / unscaled.sum()

    def newton(coefficients: Array) -> tuple[Array, Array]:
        current = weights_at(coefficients)
        means = current @ features
        slope = means + slack * coefficients
        step = _solved(features - means, current, slack, slope)
        tried = coefficients[:, None] - step[:, None] * lengths
        costs = log_sum_exp(logs[:, None] + features @ tried) + slack * xp.sum(tried**2, axis=0) / 2
        return tried[:, xp.argmax(costs <= costs.min() + _TIED)], slope @ step

    def unless_settled(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        coefficients, gain = state
        return cond(gain < _SETTLED, lambda: state, lambda: newton(coefficients)), None

    start = xp.zeros_like(features[0]), xp.ones_like(features[0, 0])
    (coefficients, _), _ = scan(unless_settled, start, None, _STEPS)
    return weights_at(coefficients)


def _solved(centred: Array, weights: Array, slack: Array, slope: Array) -> Array:
    """(covariance + slack)⁻¹ slope. For many features, roughly, by conjugate gradients."""
    if len(slope) <= _WIDEST_SOLVED:
        ridge = slack * xp.eye(len(slope), dtype=slope.dtype)
        return xp.linalg.solve((weights * centred.T) @ centred + ridge, slope)

    def improve(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, ...], None]:
        step, residual, direction = state
        image = (weights * (centred @ direction)) @ centred + slack * direction
        length = quotient(residual @ residual, direction @ image)
        remaining = residual - length * image
        turned = remaining + quotient(remaining @ remaining, residual @ residual) * direction
        return (step + length * direction, remaining, turned), None

    return scan(improve, (xp.zeros_like(slope), slope, slope), None, _CONJUGATE_STEPS)[0][0]
