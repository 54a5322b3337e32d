// The work on each pair, after its distances: kernel values, masks, sums and slopes.
//
// A chunk is a few rows of one strip. It is so small that each step leaves its result in the first
// cache, so the steps can be separate loops, and any kernel can meet any kind of sum.
#pragma once

#include <algorithm>
#include <vector>

#include "packing.h"
#include "schedule.h"

namespace jmmd {

constexpr Index kChunkRows = 64;
constexpr Index kChunk = kChunkRows * kPanel;

struct Chunk {
  Index top, height;  // its rows in the tile
  Index column;       // the first of its panel
  Real share;         // 1/2 for a square on the diagonal, whose pairs come in both orders

  Index size() const { return height * kPanel; }
};

enum class Wanted { kValues, kSlopes, kParameterSlopes };

// One term's derivatives in its parameters, on a chunk.
struct ParameterSlopes {
  Real by_weight[kChunk], by_log_q[kChunk], by_shape[kChunk];
};

// Adds a term to the `earlier` values and slopes.
template <Profile Kind, Wanted What>
void add_term(const Term term, const Real* distances, Index size, const Real* earlier_values,
              Real* values, const Real* earlier_slopes, Real* slopes, ParameterSlopes* out) {
#pragma GCC unroll 2
  for (Index i = 0; i < size; i += kLanes) {
    const Point point = profile<Kind>(load(distances + i) * term.stretch, term.shape);
    store(values + i, load(earlier_values + i) + term.weight * point.value);
    if constexpr (What != Wanted::kValues) {
      store(slopes + i, load(earlier_slopes + i) + term.slope_weight * point.slope);
    }
    if constexpr (What == Wanted::kParameterSlopes) {
      store(out->by_weight + i, point.value);
      store(out->by_log_q + i, point.slope * point.q);
      if constexpr (Kind == Profile::kRational || Kind == Profile::kPolynomial) {
        store(out->by_shape + i, point.by_parameter);
      }
    }
  }
}

// A whole kernel of one term, summed at once: the common case, in one loop. It adds the values
// times their rows' weights to `by_column`. The distances become slopes, times both weights.
template <Profile Kind, bool Slopes>
void add_only_term(const Term term, Index height, const Real* row_weights,
                   const Vec* column_weights, Real* distances, Real* by_column) {
  const Vec across[] = {term.slope_weight * column_weights[0],
                        term.slope_weight * column_weights[1]};
  Registers<2> block;
  for (Index top = 0; top < height; top += 2) {
    block.each([&](int row, int v) __attribute__((always_inline)) {
      Real* at = distances + (top + row) * kPanel + v * kLanes;
      const Real weight = row_weights[top + row];
      const Point point = profile<Kind>(load(at) * term.stretch, term.shape);
      block.sums[0][v] += weight * point.value;
      if constexpr (Slopes) store(at, point.slope * (weight * across[v]));
    });
  }
  for (int v = 0; v < kAcross; ++v) add_to(by_column + v * kLanes, term.weight * block.sums[0][v]);
}

inline double inner_product(const Real* a, const Real* b, Index size) {
  Registers<4> block;
  for (Index i = 0; i < size; i += 4 * kPanel) {
    block.each([&](int row, int v) __attribute__((always_inline)) {
      const Index at = i + row * kPanel + v * kLanes;
      block.sums[row][v] += load(a + at) * load(b + at);
    });
  }
  Vec sum = {};
  block.each([&](int row, int v) { sum += block.sums[row][v]; });
  return sum_of(sum);
}

// Adds term(row, v, entry) up along each column, and gives `take(v, sum)` the sums.
template <class Term, class Take>
JMMD_INLINE void sum_columns(const Real* entries, Index height, Term term, Take take) {
  Registers<4> block;
  for (Index top = 0; top < height; top += 4) {
    block.each([&](int row, int v) __attribute__((always_inline)) {
      block.sums[row][v] += term(top + row, v, load(entries + (top + row) * kPanel + v * kLanes));
    });
  }
  for (int v = 0; v < kAcross; ++v) {
    take(v, (block.sums[0][v] + block.sums[1][v]) + (block.sums[2][v] + block.sums[3][v]));
  }
}

// Sets each entry to change(row, v, entry).
template <class Change>
JMMD_INLINE void update(Real* entries, Index height, Change change) {
#pragma GCC unroll 2
  for (Index row = 0; row < height; ++row) {
    for (int v = 0; v < kAcross; ++v) {
      Real* at = entries + row * kPanel + v * kLanes;
      store(at, change(row, v, load(at)));
    }
  }
}

// An entry for each row and each column of a chunk.
template <class T>
struct Edges {
  const T* rows;
  decltype(load(rows)) columns[kAcross];

  Edges(const std::vector<T>& of_rows, const std::vector<T>& of_columns, const Tile& tile,
        const Chunk& chunk)
      : rows(&of_rows[tile.rows.first + chunk.top]) {
    for (int v = 0; v < kAcross; ++v) {
      columns[v] = load(&of_columns[tile.columns.first + chunk.column + v * kLanes]);
    }
  }
};

// Zeroes the entries that pair a row with itself.
inline void clear_diagonal(const Chunk& chunk, Real* entries) {
  for (int i = 0; i < kPanel && chunk.share != 1; ++i) entries[i * kPanel + i] = 0;
}

// Zeroes the entries of the pairs that do not count.
inline void mask(const Problem& problem, const Packed& packed, const Tile& tile, const Chunk& chunk,
                 Real* entries) {
  const Margin &a = packed.margins[tile.rows.side], &b = packed.margins[tile.columns.side];
  if (problem.distinct) clear_diagonal(chunk, entries);
  if (!a.units.empty()) {
    const Edges<Bits> units(a.units, b.units, tile, chunk);
    update(entries, chunk.height, [&](Index row, int v, Vec entry) {
      return where(units.rows[row] != units.columns[v], entry);
    });
  }
  if (!a.strata.empty()) {
    const Edges<Bits> strata(a.strata, b.strata, tile, chunk);
    update(entries, chunk.height, [&](Index row, int v, Vec entry) {
      return where(strata.rows[row] == strata.columns[v], entry);
    });
  }
}

}  // namespace jmmd
