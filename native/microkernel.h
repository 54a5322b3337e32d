// The micro-kernel, and the distances and gradients that are made with it.
//
// Rows are packed in panels of kPanel rows, as [panel][feature][row]. The pairs of some rows with
// one panel make a strip, as [row][column], so that every loop runs over whole vectors of columns.
#pragma once

#include <algorithm>

#include "vectors.h"

namespace jmmd {

#if JMMD_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr bool kManyRegisters = true;  // 32 vectors, where others have 16
#else
constexpr bool kManyRegisters = false;
#endif

// How many rows of sums fit in the registers: for a product, for a difference, and for a difference
// that also holds its columns' own features there.
constexpr int kProductRows = kManyRegisters ? 8 : 6;
constexpr int kDifferenceRows = kManyRegisters ? 8 : 4;
constexpr int kHoldingRows = kManyRegisters ? 6 : 3;
constexpr int kSpareRows = 8;  // that a strip needs past its end, since rows come in such blocks

// How two rows are compared.
enum class Form {
  kInner,            // a . b
  kFromNorms,        // |a|^2 + |b|^2 - 2 a . b, for rows near their origin
  kFromMaxima,       // the sum of 2 max(a, b) - a - b, which is that of |a - b|; likewise
  kSquares,          // the sum of (a - b)^2
  kWeightedSquares,  // the sum of (weight (a - b))^2
  kAbsolutes,        // the sum of weight |a - b|
};

// These take a number for each row, its `norms`, and are exact only to a few roundings of those.
constexpr bool is_centred(Form form) {
  return form == Form::kFromNorms || form == Form::kFromMaxima;
}
constexpr bool is_absolute(Form form) {
  return form == Form::kFromMaxima || form == Form::kAbsolutes;
}
constexpr bool is_product(Form form) { return form == Form::kInner || form == Form::kFromNorms; }

template <int Number = 0, class Use>
JMMD_INLINE void with_form(Form form, Use use) {
  constexpr auto kForm = static_cast<Form>(Number);
  if (form == kForm) return use(std::integral_constant<Form, kForm>());
  if constexpr (kForm != Form::kAbsolutes) with_form<Number + 1>(form, use);
}

// Packed rows, from the start of a panel on.
struct Panels {
  const Real* cells;
  const Real* norms;
  Index features;

  const Real* at(std::size_t row, Index feature) const {
    return cells + (row / kPanel * features + feature) * kPanel + row % kPanel;
  }
};

template <int Rows>
struct Registers {
  Vec sums[Rows][kAcross] = {};

  template <class Visit>
  static JMMD_INLINE void each(Visit visit) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kAcross; ++v) visit(row, v);
    }
  }

  // The micro-kernel. For each k, adds term(left(row, k), right[k][v]) to each sum.
  template <class Left, class Term>
  JMMD_INLINE void add(Index depth, Left left, const Real* right, Term term) {
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k) {
      each([&](int row, int v) __attribute__((always_inline)) {
        sums[row][v] += term(splat(left(row, k)), load(right + k * kPanel + v * kLanes), k, row, v);
      });
    }
  }
};

// A strip of distances between `height` rows of a and one panel of b, over `depth` features from
// `first` on. Unless `first` is 0, they are added to what the strip holds.
template <Form How, int Rows>
void distances_by(const Panels a, Index height, const Panels b, Index column, Index first,
                  Index depth, const Real* weights, Real* strip) {
  const Real *right = b.at(column, first), *weight = weights + first;
  const Vec norms[] = {load(b.norms + column), load(b.norms + column + kLanes)};
  const auto add_block = [&](Index top, auto left) __attribute__((always_inline)) {
    Registers<Rows> block;
    block.add(depth, left, right, [&](Vec x, Vec y, [[maybe_unused]] Index k, int, int) {
      if constexpr (is_product(How))
        return x * y;
      else if constexpr (How == Form::kFromMaxima)
        return maximum(x, y);
      else if constexpr (How == Form::kAbsolutes)
        return absolute(x - y) * weight[k];
      else if constexpr (How == Form::kSquares)
        return (x - y) * (x - y);
      else
        return ((x - y) * weight[k]) * ((x - y) * weight[k]);
    });
    const auto finish = [&](auto so_far) __attribute__((always_inline)) {
      block.each([&](int row, int v) __attribute__((always_inline)) {
        constexpr Real kFactor = How == Form::kFromNorms ? -2 : How == Form::kFromMaxima ? 2 : 1;
        Real* at = strip + (top + row) * kPanel + v * kLanes;
        store(at, so_far(at, row, v) + kFactor * block.sums[row][v]);
      });
    };
    if (first > 0) {
      finish([](const Real* at, int, int) { return load(at); });
    } else if constexpr (is_centred(How)) {
      finish([&](const Real*, int row, int v) { return a.norms[top + row] + norms[v]; });
    } else {
      finish([](const Real*, int, int) { return splat(-0.0); });
    }
  };
  if constexpr (kPanel % Rows == 0) {  // a block then lies in one panel, and needs one pointer
    for (Index top = 0; top < height;) {
      const Real* left = a.at(top, first);
      for (int i = 0; i < kPanel; i += Rows, top += Rows, left += Rows) {
        add_block(top, [=](int row, Index k) { return left[k * kPanel + row]; });
      }
    }
  } else {
    for (Index top = 0; top < height; top += Rows) {
      const Real* left[Rows];
      for (int row = 0; row < Rows; ++row) left[row] = a.at(std::min(top + row, height - 1), first);
      add_block(top, [&](int row, Index k) { return left[row][k * kPanel]; });
    }
  }
}

template <Form How, class... Arguments>
JMMD_INLINE void distances(Index features, Arguments... arguments) {
  // With few features, the smaller block's simpler addresses save more than its loads cost.
  if (is_product(How) && features > 32)
    distances_by<How, kProductRows>(arguments...);
  else
    distances_by<How, kDifferenceRows>(arguments...);
}

// For each feature from `first` to `end` and each column of a strip of slopes, the sum down the
// strip of term(slope, the row's feature, the column's). `take(feature, v, sum)` gets each.
template <int Rows, class Term, class Take>
void down_strip(const Panels& a, Index height, const Real* own, Index first, Index end,
                const Real* strip, Term term, Take take) {
  for (; first + Rows <= end; first += Rows) {
    Registers<Rows> block, held;
    block.each([&](int row, int v) __attribute__((always_inline)) {
      held.sums[row][v] = load(own + (first + row) * kPanel + v * kLanes);
    });
    for (Index top = 0; top < height; top += kPanel) {
      const Real* left = a.at(top, first);
      block.add(
          kPanel, [&](int row, Index k) { return left[row * kPanel + k]; }, strip + top * kPanel,
          [&](Vec x, Vec slope, Index, int row, int v) {
            return term(slope, x, held.sums[row][v]);
          });
    }
    block.each([&](int row, int v)
                   __attribute__((always_inline)) { take(first + row, v, block.sums[row][v]); });
  }
  if constexpr (Rows > 1) {
    down_strip<(Rows > 2 ? Rows - 2 : 1)>(a, height, own, first, end, strip, term, take);
  }
}

// The gradient in the rows of the panel `own`, but for a factor for each feature, as such a panel.
// `strip` has the slope in each pair's distance.
template <Form How>
void row_gradients(const Panels& a, Index height, const Real* own, Index first, Index end,
                   const Real* strip, Real* out) {
  Registers<kAcross> halves;
  if constexpr (How == Form::kFromNorms) {
    for (Index top = 0; top < height; top += kAcross) {
      halves.each([&](int row, int v) __attribute__((always_inline)) {
        halves.sums[row][v] += load(strip + (top + row) * kPanel + v * kLanes);
      });
    }
  }
  const Vec totals[] = {halves.sums[0][0] + halves.sums[1][0],
                        halves.sums[0][1] + halves.sums[1][1]};
  down_strip<is_product(How) ? kProductRows : kHoldingRows>(
      a, height, own, first, end, strip,
      [](Vec slope, Vec x, [[maybe_unused]] Vec y) {
        if constexpr (is_product(How))
          return slope * x;
        else if constexpr (is_absolute(How))
          return where(y > x, slope) - where(y < x, slope);
        else
          return slope * (y - x);
      },
      [&](Index feature, int v, Vec sum) {
        const Index at = feature * kPanel + v * kLanes;
        store(out + at, How == Form::kFromNorms ? totals[v] * load(own + at) - sum : sum);
      });
}

// For each feature, adds the sum of the slopes times that feature's part of the distance. It could
// be had from the rows' gradients, but those would cancel between far clusters.
template <bool Absolute>
void scale_gradients(const Panels& a, Index height, const Real* own, Index first, Index end,
                     const Real* strip, Real* out) {
  down_strip<kHoldingRows>(
      a, height, own, first, end, strip,
      [](Vec slope, Vec x, Vec y) {
        return Absolute ? slope * absolute(y - x) : (slope * (y - x)) * (y - x);
      },
      [&](Index feature, int, Vec sum) { add_to(out + feature * kLanes, sum); });
}

// Copies kPanel x kPanel entries of a strip, with rows and columns swapped.
inline void transpose_square(const Real* from, Real* to) {
  for (int row = 0; row < kPanel; row += kLanes) {
    for (int column = 0; column < kPanel; column += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * kPanel + column);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * kPanel + row, square[i]);
    }
  }
}

}  // namespace jmmd
