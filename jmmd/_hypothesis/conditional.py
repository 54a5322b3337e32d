"""The test of whether x and y depend on each other, once a context of numbers is known.

The context is regressed out of each column, and then out of features of what is left. Under the
null a product of one feature of x and one of y has mean 0, which random signs test (Shah and
Peters, 2020). Two samples are the case where y says which sample a row is from.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jmmd import _random
from jmmd._arrays import add_by, each, in_turn, stop_gradient, xp
from jmmd._call.paired import Paired
from jmmd._checks import check_fits, require
from jmmd._designs.units import kept_rows, renumbered
from jmmd._devices import Engine, gathered, local, local_share
from jmmd._hypothesis.atoms import (
    MOST_ATOMS,
    Partition,
    atoms_of,
    ranked_evenly,
    softened,
    with_codes,
)
from jmmd._hypothesis.columns import RANK_ROWS
from jmmd._hypothesis.crossings import Variable, column_pair_products, stratum_signs, variable
from jmmd._hypothesis.members import check_columns
from jmmd._hypothesis.order import require_no_series
from jmmd._hypothesis.pursuit import MOST_TAKEN, fit_context, pursued
from jmmd._hypothesis.results import adjusted_pvalues, fused, handicap, ranked_scores, tied_squares
from jmmd._hypothesis.signs import BUNDLES, FEWEST_UNITS, bundles_of, random_signs, z_scores
from jmmd._numerics import nan_unless, quotient
from jmmd._samples.label_arrays import DESIGNS
from jmmd._samples.sample import Sample
from jmmd._scales import column_scales, sorted_columns

_FEWEST_ROWS, _ROWS_PER_COLUMN, _MOST_CONTEXT = 20, 10, 100
_MOST_PAIRS = 4096  # of a column of x and one of y, past which only linear relations are tested
_MOST_LINEAR_PAIRS = 2**18
_TIED_SHARE = 0.2  # of a column's rows on one value, past which it has no residual worth ranking
_LEAST_VARIANCE = 0.8  # of a product, over that which its factors' variances give
# How the level is shared. "varying" is a linear relation whose slope changes with the context.
_WEIGHTS = {
    "linear": 0.46,
    "quadratic": 0.24,
    "curved": 0.07,
    "varying": 0.13,
    "all linear": 0.05,
    "interactions": 0.05,
}

# The statistic, its p-value and its null distribution; and a p-value for each column of x.
Outcome = tuple[tuple[Array, Array, Array], Array]


def run_given(
    key: Array,
    named: dict[str, Sample],
    size: int,
    engine: Engine | None,
    two_samples: bool = False,
) -> Outcome:
    """Test "x" against "y" at like numbers in "given". The context's labels are x's strata."""
    call = Paired(named, [[], [], []], min_rows=FEWEST_UNITS, unweighted=True, designs=DESIGNS)
    in_x, in_y, in_context = (shape[0] for shape in call.shapes)
    rows = call.all_rows(engine)[0]
    check_columns(max(in_x, in_y), "fewer at a time")
    if in_context > _MOST_CONTEXT:
        raise ValueError(
            f"given has {in_context} columns of numbers, too many to allow for: the limit is "
            f"{_MOST_CONTEXT}. Keep those that matter, or summarise them in a few scores."
        )
    if in_x * in_y > _MOST_LINEAR_PAIRS:
        raise ValueError(
            f"x and y have {in_x * in_y:,} pairs of columns, and with a context the limit is "
            f"{_MOST_LINEAR_PAIRS:,}. Project them to fewer columns."
        )
    floats = 2 * MOST_ATOMS + 4 * MOST_TAKEN + (in_x + in_y) * (32 + 3 * in_context)
    check_fits(4.0 * rows * floats, f"Allowing for a context on {rows:,} rows", "Test a subsample")
    check_fits(
        64.0 * size * (BUNDLES + in_x + 16 * in_y), f"{size:,} draws", "Lower num_permutations"
    )
    return call.run(_test_given, engine, key, size=size, two_samples=two_samples)


def _test_given(
    engine: Engine, key: Array, *samples: Sample, size: int, two_samples: bool
) -> Outcome:
    # A step or a cell may join any rows, so every device works on all of them.
    x, y, context = jax.tree.map(
        lambda array: gathered(engine, stop_gradient(array)),
        [sample._replace(mask=kept_rows(sample)) for sample in samples],
    )
    here = local(engine)
    fit_key, deal_key, sign_key = _random.split(key, 3)
    rest = _unexplained(here, fit_key, x, y, context, two_samples)
    bundle, used = bundles_of(here, deal_key, x)
    signs = random_signs(sign_key, size, used.dtype)

    def squared_z(ours: Array, theirs: Array) -> Array:
        """`(pairs, draws)`, for each of our `(functions, rows)` with each of theirs."""
        products = (ours[:, None] * theirs).reshape(-1, len(bundle))
        sums = each(lambda product: add_by(product, bundle, BUNDLES), products)
        # Rare values that happen never to meet give products that vary too little.
        usual = xp.outer(xp.sum(ours**2, axis=1), xp.sum(theirs**2, axis=1)).ravel() / x.mask.sum()
        trust = xp.minimum(quotient(xp.sum(products**2, axis=1), _LEAST_VARIANCE * usual), 1)
        observed = xp.where(xp.arange(size + 1) == 0, rest.shrinkage * trust[:, None], 1)
        return (observed * z_scores(sums, used, signs) ** 2).astype(used.dtype)

    def strongest(ours: Array, theirs: Array) -> Array:
        return in_turn(lambda one: squared_z(one[None], theirs).max(axis=0), ours, len(ours))

    def of_column(ours: Array) -> tuple[dict[str, Array], Array]:
        theirs, linear = rest.y, squared_z(ours[:1], rest.y[:, 0])
        kinds = {"linear": [linear]}
        if len(rest.x) * len(rest.y) <= _MOST_PAIRS:
            kinds["varying"] = [squared_z(ours[0] * rest.slants, theirs[:, 0])]
            kinds["quadratic"] = [squared_z(ours[1:2], theirs[:, 0])]
            kinds["curved"] = [squared_z(ours[2:], theirs[:, 0])]
            if not two_samples:  # all features of a label are one
                kinds["quadratic"].append(squared_z(ours[:1], theirs[:, 1]))
                kinds["curved"].append(squared_z(ours[:1], xp.concatenate(theirs[:, 2:])))
                kinds["curved"].append(squared_z(ours[1:2], theirs[:, 1]))
        stacks = {name: xp.concatenate(parts) for name, parts in kinds.items()}
        handicapped = [z + handicap(_WEIGHTS[name], len(z)) for name, z in stacks.items()]
        largest = {name: z.max(axis=0) for name, z in stacks.items()}
        return largest | {"all linear": linear.sum(axis=0)}, xp.concatenate(handicapped).max(axis=0)

    kinds, by_column = in_turn(of_column, rest.x, len(rest.x))
    overall = {"all linear": kinds.pop("all linear").sum(axis=0)}
    overall |= {name: values.max(axis=0) for name, values in kinds.items()}
    if rest.pairs:
        each_side = [strongest(*factors) for factors in rest.pairs]
        overall["interactions"] = xp.concatenate(each_side).max(axis=0)
    tied = tied_squares(signs)
    combined = fused({name: (z[None], tied) for name, z in overall.items()}, _WEIGHTS)[1]
    return nan_unless(rest.sound, (ranked_scores(combined), adjusted_pvalues(by_column)))


class _Unexplained(NamedTuple):
    """What the context leaves of x and y. The last axis of each array is the rows."""

    x: Array  # for each column: its normal score, the square of that, and cosines of its rank
    y: Array
    pairs: list[tuple[Array, Array]]  # products of two scores of one, and the scores of the other
    slants: Array  # functions of the context, with which a slope may vary
    shrinkage: Array  # of the variance of a sum of products, as the residuals show it
    sound: Array


def _unexplained(
    engine: Engine, key: Array, x: Sample, y: Sample, context: Sample, two_samples: bool
) -> _Unexplained:
    atom_key, head_key = _random.split(key)
    kept = x.mask.astype(x.points.dtype)
    in_x, columns = x.points.shape[1], context.points.shape[1]

    def in_spreads(sample: Sample) -> Array:
        centre, spread = column_scales(engine, sorted_columns(sample), x.mask.sum(), [sample])
        return xp.clip((sample.points - centre) / spread, -1e12, 1e12).T

    def as_variable(values: Array) -> Variable:
        return variable(engine, head_key, x._replace(points=values.T, groups=None, strata=None))

    cells = Partition(renumbered([] if x.strata is None else [x.strata], x.mask), kept)
    needed = max(_FEWEST_ROWS, _ROWS_PER_COLUMN * columns)
    sound = require(
        cells.freedom + 1 >= needed,
        f"given has {columns} column(s) of numbers, too many for the rows: that takes {needed} "
        "rows, and one more for each further stratum. Give more rows, or a smaller context.",
    )
    z, targets = in_spreads(context), softened(xp.concatenate([in_spreads(x), in_spreads(y)]))
    slants = _slants(z, cells, by_stratum=x.strata is not None)

    units = None if x.groups is None else Partition(renumbered([x.groups], x.mask), kept)
    cells = with_codes(cells, units, z, targets, in_x)
    centred = cells.centred(targets)
    atoms = atoms_of(atom_key, cells, units, z, centred)
    fit = fit_context(atoms, centred, in_x, columns)
    residuals = fit.residuals(centred)
    if two_samples:
        sound &= _overlap(y.points[:, 0], residuals[-1], targets[-1], kept)
    else:
        sound &= require_no_series_within(engine, [x, y], xp.split(residuals, [in_x]), cells)

    features = _rank_features(as_variable, targets, residuals, kept)
    shape = features.shape
    centred = cells.centred(features.reshape(-1, len(kept))).reshape(shape)
    first_settled = fit.settled
    fit = pursued(atoms, fit, centred[:, :2].reshape(-1, len(kept)), 2 * in_x)
    sound &= require(
        first_settled & fit.settled,
        "The context sets both x and y too closely, or in too intricate a way, for these rows to "
        "show what is left. Give more rows, or a smaller context.",
    )
    of_x, of_y = xp.split(fit.residuals(centred.reshape(-1, len(kept))).reshape(shape), [in_x])

    def interactions(ours: Array) -> Array:
        return fit.residuals(cells.centred(column_pair_products(as_variable(ours[:, 0])).T))

    pairs = [(interactions(a), b[:, 0]) for a, b in ((of_x, of_y), (of_y, of_x)) if len(a) > 1]
    return _Unexplained(of_x, of_y, pairs, slants, _shrinkage(fit.basis, cells, units), sound)


def _slants(context: Array, cells: Partition, by_stratum: bool) -> Array:
    """A soft step and a V in each column of the context, and patterns of signs by stratum."""
    ranks = ranked_evenly(context, cells.kept)
    slants = [xp.tanh(2 * ranks), abs(ranks) - 3**0.5 / 2]
    if by_stratum:
        slants.append(stratum_signs(cells.number, cells.kept.dtype).T)
    return xp.concatenate(slants)


def _rank_features(
    as_variable: Callable[[Array], Variable], targets: Array, residuals: Array, kept: Array
) -> Array:
    """`(columns, features, rows)`: functions of the rank of each residual, or of a tied column."""
    # Among the equal values of a count or a flag, the residual's rank is a function of the context.
    _, repeats = as_variable(targets).ranks(targets.T)
    is_tied = repeats.max(axis=0) > _TIED_SHARE * xp.minimum(kept.sum(), RANK_ROWS)
    values = xp.where(is_tied[:, None], targets, residuals)
    features, _ = as_variable(values).ranks(values.T)
    return features.transpose(1, 2, 0)


def _shrinkage(basis: Array, cells: Partition, units: Partition | None) -> Array:
    """The share of a sum of products' variance that shows in residuals from this basis."""
    free = cells.kept * (1 - 1 / cells.sizes - xp.sum(basis**2, axis=0))  # 1 less the leverage
    by_rows = quotient(free @ free, free.sum())
    if units is None:
        return by_rows
    return xp.minimum(by_rows, 1 - units.between(basis).sum() / units.how_many)


def _overlap(side: Array, residual: Array, target: Array, kept: Array) -> Array:
    """Whether the context leaves enough doubt about which sample a row is from."""
    rows = kept.sum()
    doubt = (residual @ residual) / (rows * xp.var(target, where=kept > 0))
    full = rows * xp.var(side, where=kept > 0)  # m n / (m + n)
    return require(
        (doubt * full >= xp.sqrt(rows) / 5) | (doubt >= 0.25),
        "The contexts of x and y hardly overlap: the context alone tells which sample a row is "
        "from, so no rows can be compared. Give rows with like contexts, or leave out of given "
        "the column that separates them.",
    )


def require_no_series_within(
    engine: Engine, samples: list[Sample], residuals: list[Array], cells: Partition
) -> Array:
    """Refuse x and y if they are series even in their `(columns, rows)` of residuals."""
    counted = cells.kept * cells.sizes >= _FEWEST_ROWS  # centring makes a few rows alike
    mask = local_share(engine, counted)
    rests = [samples[0]._replace(points=local_share(engine, r.T), mask=mask) for r in residuals]
    return require_no_series(engine, samples, rests)
