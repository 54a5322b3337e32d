"""The fused sum for NVIDIA GPUs, in Triton. `gpu.py` prepares its arrays, and reads its results.

A program keeps one tile of rows, and meets tiles of columns in turn, as flash attention does. It
writes only to its own rows of the results, so nothing is atomic and the bits are repeatable.

Inner products run on the tensor cores. Each row is scaled by a power of two, its unit, and split
into two float16 parts. Three products of parts give about 22 bits, where TF32 gives 11.
"""

import triton
import triton.language as tl

from jmmd._formulas import distances

FAR = tl.constexpr(distances.FAR)
MAX_SQUARED_RADIUS = tl.constexpr(distances.MAX_SQUARED_RADIUS)
MIN_SEPARATION = tl.constexpr(distances.MIN_SEPARATION)


@triton.jit
def sum_over_pairs(
    cells_t,  # (WIDTH, LENGTH): the pooled rows as they are, transposed
    high,  # (LENGTH, WIDTH): the two parts of each row about the origin, if there are PRODUCTS
    low,
    margins,  # (4, LENGTH): each row's weight, cotangent, squared norm and unit
    labels,  # (3, LENGTH): each row's unit of the design, stratum and cell
    # One over each column's scale; each term's weight, stretch, shape and level; and the cotangents
    # of the square, and of the table or of the 2 x 2 pairs of sides.
    numbers,
    totals,  # (parts, tiles): of k times both weights and the cotangent of their pair of sides
    sums,  # (parts, 4, rows): of k over each side, of k², and the gradient in the row's weight
    by_cell,  # (parts, rows, CELL_CHUNKS * CELLS_AT_ONCE)
    by_term,  # (parts, rows, SLOTS): the gradients in each term's weight, log stretch and shape
    pulls,  # (parts, WIDTH, rows): the gradients in the scaled rows
    stretches,  # (parts, WIDTH, rows): each row's part of those in the logs of 1 / scale
    BATCH_STEPS: tl.constexpr,  # for each input, from one entry of a batch to the next
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,  # columns in one product
    CHUNK: tl.constexpr,  # columns whose differences are taken at once
    SPLIT: tl.constexpr,  # the first tile of the second side
    ROWS: tl.constexpr,  # the first tile of rows, and how many there are
    COLUMNS: tl.constexpr,  # the first tile of columns, and how many there are
    MOVING: tl.constexpr,  # the first tile of rows that get `pulls`, and how many do
    TURNS: tl.constexpr,  # the tiles of columns that one part meets
    PARTS: tl.constexpr,
    HALF: tl.constexpr,  # whether a tile meets only the half circle of tiles after it
    METRIC: tl.constexpr,
    PROFILES: tl.constexpr,  # the name and the degree of each term
    KINK: tl.constexpr,  # whether the slope jumps at a tie, so that near rows need differences
    PRODUCTS: tl.constexpr,  # whether distances come from inner products, where those are exact
    DISTINCT: tl.constexpr,  # whether a row's pair with itself is left out
    UNITS: tl.constexpr,  # whether the pairs within one unit of the design are left out
    STRATA: tl.constexpr,  # whether only the pairs within one stratum count
    CELLS: tl.constexpr,  # of the table, or 0 if there is none
    CELL_CHUNKS: tl.constexpr,
    CELLS_AT_ONCE: tl.constexpr,
    SQUARE: tl.constexpr,
    BACKWARD: tl.constexpr,
    SLOTS: tl.constexpr,  # 0 if the terms' parameters need no gradient
    STRETCHES: tl.constexpr,  # whether the scales for each feature need a gradient
):
    """Add up one tile of rows against one part's tiles of columns."""
    entry = tl.program_id(0) // ROWS[1]
    place, part, chunk = tl.program_id(0) % ROWS[1], tl.program_id(1), tl.program_id(2)
    entry = entry.to(tl.int64)
    cells_t, high, low = (
        cells_t + entry * BATCH_STEPS[0],
        high + entry * BATCH_STEPS[1],
        low + entry * BATCH_STEPS[2],
    )
    margins, labels = margins + entry * BATCH_STEPS[3], labels + entry * BATCH_STEPS[4]
    inverse = numbers + entry * BATCH_STEPS[5]
    terms = inverse + WIDTH
    cotangents = terms + 4 * len(PROFILES)

    HEIGHT: tl.constexpr = ROWS[1] * TILE
    tile, inside, copy = ROWS[0] + place, place * TILE + tl.arange(0, TILE), entry * PARTS + part
    rows = tile * TILE + tl.arange(0, TILE)
    pulls, stretches = pulls + copy * WIDTH * HEIGHT, stretches + copy * WIDTH * HEIGHT
    first, second = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    squares, by_weight = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    tabled = tl.zeros([TILE, CELLS_AT_ONCE], tl.float32)
    term_sums = tl.zeros([TILE, SLOTS + (SLOTS == 0)], tl.float32)
    own_cells = chunk * CELLS_AT_ONCE + tl.arange(0, CELLS_AT_ONCE)

    for turn in range(TURNS):
        step = part * TURNS + turn
        if HALF:
            other = (tile + step) % COLUMNS[1]
            once = (step == 0) | (2 * step == COLUMNS[1])
            orders = tl.where(2 * step > COLUMNS[1], 0.0, tl.where(once, 1.0, 2.0))
        else:
            other = COLUMNS[0] + step % COLUMNS[1]
            orders = tl.where(step < COLUMNS[1], 1.0, 0.0)
        columns = other * TILE + tl.arange(0, TILE)
        weights, itself = orders * tl.load(margins + columns), rows[:, None] == columns[None, :]

        by_products = False
        if PRODUCTS:
            distance, by_products = _from_products(
                high, low, margins, rows, columns, LENGTH, WIDTH, TILE, DEPTH, METRIC, KINK
            )
            if METRIC == "squares":
                distance = tl.where(itself, 0.0, distance)
                if not by_products:
                    distance = _from_cells(
                        cells_t, inverse, rows, columns, LENGTH, WIDTH, TILE, CHUNK, METRIC
                    )
        else:
            distance = _from_cells(
                cells_t, inverse, rows, columns, LENGTH, WIDTH, TILE, CHUNK, METRIC
            )

        k, slope = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
        for term in tl.static_range(len(PROFILES)):
            value, by_q, _, _ = _profile(terms + 4 * term, distance, *PROFILES[term])
            weight = tl.load(terms + 4 * term)
            k += weight * value
            slope += weight * tl.load(terms + 4 * term + 1) * by_q
        k = _counted(k, labels, rows, columns, itself, LENGTH, DISTINCT, UNITS, STRATA)

        weighted = k * weights[None, :]
        row_sums = tl.sum(weighted, 1)
        first += tl.where(other < SPLIT, row_sums, 0.0)
        second += tl.where(other < SPLIT, 0.0, row_sums)
        if BACKWARD:
            # With cotangents p of the rows' sums, s of the square and t of a pair's cells, the
            # pair adds k (p w' + w p' + w w' (t + s k)) to what is differentiated.
            if CELLS:
                cells = labels + 2 * LENGTH
                ours, theirs = tl.load(cells + rows)[:, None], tl.load(cells + columns)[None, :]
                # The table's rows are the first side's.
                pairs = theirs * CELLS + ours if ROWS[0] else ours * CELLS + theirs
            else:
                pairs = 2 * (tile >= SPLIT).to(tl.int32) + (other >= SPLIT).to(tl.int32)
            by_other = orders * tl.load(margins + LENGTH + columns)[None, :]
            by_other += weights[None, :] * tl.load(cotangents + 1 + pairs)
            if SQUARE:
                by_other += tl.load(cotangents) * weighted
            by_weight += tl.sum(k * by_other, 1)
            if SQUARE:
                by_other += tl.load(cotangents) * weighted
            factors = tl.load(margins + rows)[:, None] * by_other
            factors += tl.load(margins + LENGTH + rows)[:, None] * weights[None, :]
            factors = _counted(
                factors, labels, rows, columns, itself, LENGTH, DISTINCT, UNITS, STRATA
            )
            if SLOTS:
                term_sums += _term_gradients(terms, distance, factors, PROFILES, SLOTS)
            slope *= factors
            if METRIC != "inner":  # it would cancel only up to rounding
                slope = tl.where(itself, 0.0, slope)
            if STRETCHES | ((tile >= MOVING[0]) & (tile < MOVING[0] + MOVING[1])):
                if PRODUCTS and by_products:
                    _pull_by_products(
                        pulls, high, low, margins, rows, columns, inside, slope, turn > 0,
                        LENGTH, WIDTH, HEIGHT, DEPTH, METRIC,
                    )  # fmt: skip
                else:
                    _pull_by_cells(
                        pulls, stretches, cells_t, inverse, rows, columns, inside, slope, turn > 0,
                        LENGTH, WIDTH, HEIGHT, CHUNK, METRIC, STRETCHES,
                    )  # fmt: skip
                tl.debug_barrier()  # the next turn reads what this one wrote
        else:
            if SQUARE:
                squares += tl.sum(weighted * k, 1)
            if CELLS:
                members = tl.load(labels + 2 * LENGTH + columns)[:, None] == own_cells[None, :]
                tabled += tl.dot(weighted, members.to(tl.float32), input_precision="tf32x3")

    sums += copy * 4 * HEIGHT + inside
    if not CELLS:
        by_sides = cotangents + 1 + 2 * (tile >= SPLIT).to(tl.int32)
        by_row = first * tl.load(by_sides) + second * tl.load(by_sides + 1)
        tl.store(totals + copy * ROWS[1] + place, tl.sum(by_row * tl.load(margins + rows)))
    if chunk == 0:
        tl.store(sums, first)
        tl.store(sums + HEIGHT, second)
        tl.store(sums + 2 * HEIGHT, squares)
        tl.store(sums + 3 * HEIGHT, by_weight)
    lines = (copy * HEIGHT + inside)[:, None]
    if CELLS and not BACKWARD:
        tl.store(by_cell + lines * (CELL_CHUNKS * CELLS_AT_ONCE) + own_cells[None, :], tabled)
    if SLOTS:
        tl.store(by_term + lines * SLOTS + tl.arange(0, SLOTS)[None, :], term_sums)


@triton.jit
def _counted(
    entries, labels, rows, columns, itself,
    LENGTH: tl.constexpr, DISTINCT: tl.constexpr, UNITS: tl.constexpr, STRATA: tl.constexpr,
):  # fmt: skip
    """A tile with 0 for the pairs that do not count."""
    if DISTINCT:
        entries = tl.where(itself, 0.0, entries)
    if UNITS:
        alike = tl.load(labels + rows)[:, None] == tl.load(labels + columns)[None, :]
        entries = tl.where(alike, 0.0, entries)
    if STRATA:
        strata = labels + LENGTH
        alike = tl.load(strata + rows)[:, None] == tl.load(strata + columns)[None, :]
        entries = tl.where(alike, entries, 0.0)
    return entries


@triton.jit
def _split_dot(a_high, a_low, b_high, b_low):
    """Tensor cores truncate as they add, so callers add these short sums in float32."""
    return tl.dot(a_high, b_high, tl.dot(a_low, b_high, tl.dot(a_high, b_low)))


@triton.jit
def _from_products(
    high, low, margins, rows, columns,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    METRIC: tl.constexpr, KINK: tl.constexpr,
):  # fmt: skip
    """A tile of inner products or of squared distances, and whether it has its digits."""
    here = rows.to(tl.int64)[:, None] * WIDTH + tl.arange(0, DEPTH)[None, :]
    there = columns.to(tl.int64)[None, :] * WIDTH + tl.arange(0, DEPTH)[:, None]
    products = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        a_high, a_low = tl.load(high + here + start), tl.load(low + here + start)
        b_high, b_low = tl.load(high + there + start), tl.load(low + there + start)
        products += _split_dot(a_high, a_low, b_high, b_low)
    units = margins + 3 * LENGTH
    products = products * tl.load(units + rows)[:, None] * tl.load(units + columns)[None, :]
    exact = True
    if METRIC == "squares":
        a, b = tl.load(margins + 2 * LENGTH + rows), tl.load(margins + 2 * LENGTH + columns)
        norms = a[:, None] + b[None, :]
        products = norms - 2 * products
        if KINK:
            separated = (products > MIN_SEPARATION * norms) | (rows[:, None] == columns[None, :])
            exact = tl.min(separated.to(tl.int32)) > 0
        else:  # a distance between a far row and a near one is large, and has digits to spare
            a, b = tl.max(a), tl.max(b)
            exact = (tl.minimum(a, b) < MAX_SQUARED_RADIUS) & (a + b < FAR)
    return products, exact


@triton.jit
def _cell_pairs(cells_t, inverse, rows, columns, features, LENGTH: tl.constexpr):
    """The rows' cells, the columns' cells and their scaled differences, in a few features."""
    starts = cells_t + features.to(tl.int64)[:, None] * LENGTH
    a, b = (
        tl.load(starts + rows[None, :])[:, :, None],
        tl.load(starts + columns[None, :])[:, None, :],
    )
    return a, b, (a - b) * tl.load(inverse + features)[:, None, None]


@triton.jit
def _from_cells(
    cells_t, inverse, rows, columns,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr,
    METRIC: tl.constexpr,
):  # fmt: skip
    """A tile of the metric in plain float32, which is exact at a tie and far from the origin."""
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, WIDTH, CHUNK):
        a, b, steps = _cell_pairs(
            cells_t, inverse, rows, columns, start + tl.arange(0, CHUNK), LENGTH
        )
        if METRIC == "inner":
            total += tl.sum(a * b, 0)
        elif METRIC == "absolute":
            total += tl.sum(tl.abs(steps), 0)
        else:
            total += tl.sum(steps * steps, 0)
    return total


@triton.jit
def _add_to(places, values, begun):
    if begun:
        values += tl.load(places)
    tl.store(places, values)


@triton.jit
def _pull_by_cells(
    pulls, stretches, cells_t, inverse, rows, columns, inside, slope, begun,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, CHUNK: tl.constexpr,
    METRIC: tl.constexpr, STRETCHES: tl.constexpr,
):  # fmt: skip
    for start in range(0, WIDTH, CHUNK):
        features = start + tl.arange(0, CHUNK)
        _, b, steps = _cell_pairs(cells_t, inverse, rows, columns, features, LENGTH)
        steps = tl.clamp(steps, -1e18, 1e18)  # where the slope is 0, and must stay so
        if METRIC == "inner":
            pull = slope[None, :, :] * b
        elif METRIC == "absolute":
            pull = slope[None, :, :] * ((steps > 0).to(tl.float32) - (steps < 0).to(tl.float32))
        else:
            pull = 2 * slope[None, :, :] * steps
        places = features.to(tl.int64)[:, None] * HEIGHT + inside[None, :]
        _add_to(pulls + places, tl.sum(pull, 2), begun)
        if STRETCHES:
            _add_to(stretches + places, tl.sum(pull * steps, 2), begun)


@triton.jit
def _pull_by_products(
    pulls, high, low, margins, rows, columns, inside, slope, begun,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
    METRIC: tl.constexpr,
):  # fmt: skip
    """Each row's slopes are scaled to fit float16, and split as the rows are."""
    units = margins + 3 * LENGTH
    scaled = slope * tl.load(units + columns)[None, :]
    size = tl.maximum(tl.max(tl.abs(scaled), 1), 1e-33) / 16384
    scaled = scaled * (1 / size)[:, None]
    upper = scaled.to(tl.float16)
    lower = (scaled - upper.to(tl.float32)).to(tl.float16)
    whole_slope = tl.sum(slope, 1) * tl.load(units + rows)
    for start in range(0, WIDTH, DEPTH):
        features = (start + tl.arange(0, DEPTH))[None, :]
        here = rows.to(tl.int64)[:, None] * WIDTH + features
        there = columns.to(tl.int64)[:, None] * WIDTH + features
        pull = size[:, None] * _split_dot(upper, lower, tl.load(high + there), tl.load(low + there))
        if METRIC == "squares":
            row = tl.load(high + here).to(tl.float32) + tl.load(low + here).to(tl.float32)
            pull = 2 * (whole_slope[:, None] * row - pull)
        _add_to(pulls + features.to(tl.int64) * HEIGHT + inside[:, None], pull, begun)


@triton.jit
def _term_gradients(terms, distance, factors, PROFILES: tl.constexpr, SLOTS: tl.constexpr):
    """For each row, four slots for each term. The first three are filled."""
    slots = tl.arange(0, SLOTS)[None, :]
    sums = tl.zeros([factors.shape[0], SLOTS], tl.float32)
    for term in tl.static_range(len(PROFILES)):
        value, by_q, q, by_shape = _profile(terms + 4 * term, distance, *PROFILES[term])
        sums += tl.where(slots == 4 * term, tl.sum(factors * value, 1)[:, None], 0.0)
        sums += tl.where(slots == 4 * term + 1, tl.sum(factors * (q * by_q), 1)[:, None], 0.0)
        sums += tl.where(slots == 4 * term + 2, tl.sum(factors * by_shape, 1)[:, None], 0.0)
    return sums


@triton.jit
def _profile(term, distance, NAME: tl.constexpr, DEGREE: tl.constexpr):
    """One term at q: k - level, its slope in q, q itself, and its slope in the shape."""
    q, shape, level = distance * tl.load(term + 1), tl.load(term + 2), tl.load(term + 3)
    by_shape = tl.zeros_like(q)
    if NAME == "constant":
        value, by_q = by_shape + (1 - level), by_shape
    elif NAME == "polynomial":
        factor, earlier, power = by_shape + 1, by_shape, 1.0
        for _ in tl.static_range(1, DEGREE):
            earlier, power = factor, power * shape
            factor = factor * (q + shape) + power
        value, by_q = q * factor - level, DEGREE * (q * earlier + power)
        by_shape = DEGREE * q * earlier
    else:
        q = tl.where(q > FAR, FAR, tl.where(q < 0, 0.0, q))  # a NaN stays
        if NAME == "energy":  # whose shape is the length that distances are in
            root = tl.sqrt_rn(q)
            value, by_q = -shape * root - level, _over(-0.5 * shape, root)
        else:
            log, log_by_q, log_by_shape = _log_profile(q, shape, NAME)
            k = tl.exp(log)
            series = 1 + log / 4 * (1 + log * (1 / 5 + log * (1 / 30 + log * (1 / 210))))
            near = log * (1 + log * (1 / 2 + log * (1 / 6) * series))
            value = tl.where(log > -0.3, near + (1 - level), k - level)
            by_q, by_shape = k * log_by_q, k * log_by_shape
    return value, by_q, q, by_shape


@triton.jit
def _log_profile(q, shape, NAME: tl.constexpr):
    """log k of a radial term, and its slopes in q and in the shape."""
    by_shape = 0.0
    if NAME == "gaussian":
        log, by_q = -0.5 * q, -0.5
    elif NAME == "laplace":
        log, by_q = -q, -1.0
    elif NAME == "rational":
        u = q * (0.5 / shape)
        log, by_q, by_shape = -shape * _log1p(u), -0.5 / (1 + u), u / (1 + u) - _log1p(u)
    elif NAME == "inverse_root":
        log, by_q = -0.5 * _log1p(q), -0.5 / (1 + q)
    elif NAME == "matern1":
        log = -tl.sqrt_rn(q)
        by_q = _over(-0.5, -log)
    elif NAME == "matern3":  # near 0 the exact form cancels
        s = tl.sqrt_rn(3 * q)
        log = tl.where(s < 0.02, -3 * q * (0.5 - s / 3 + 0.75 * q), _log1p(s) - s)
        by_q = -1.5 / (1 + s)
    else:
        s = tl.sqrt_rn(5 * q)
        log = tl.where(s < 0.02, -5 * q * (1 / 6 - 5 / 36 * q), _log1p(s + 5 / 3 * q) - s)
        by_q = -5 / 6 * (1 + s) / (1 + s + 5 / 3 * q)
    return log, by_q, by_shape


@triton.jit
def _log1p(u):
    z = u / (2 + u)
    series = 2 * z * (1 + z * z * (1 / 3 + z * z * (1 / 5 + z * z * (1 / 7))))
    return tl.where(u < 0.25, series, tl.log(1 + u))


@triton.jit
def _over(top, root):
    """The quotient, with the slope of 0 that a kink has at a tie."""
    return tl.where(root > 0, top / tl.where(root > 0, root, 1.0), 0.0)
