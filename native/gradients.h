// From a tile's slopes in its distances to the gradients in its rows and in a group's scales.
#pragma once

#include <algorithm>

#include "packing.h"
#include "schedule.h"

namespace jmmd {

// Features in one pass, so that a panel of them stays in the first cache and a band in the second.
constexpr Index kDepth = 16384 / sizeof(Real) / kPanel;

// Scratch for one group on one thread. `slopes` are the tile's strips, which lie `stride` apart.
class Gradients {
 public:
  Gradients(const Problem& problem, const Group& group, Index tallest)
      : problem_(problem), group_(group) {
    if (!std::any_of(problem.sides.begin(), problem.sides.end(),
                     [&](const Side& side) { return side.points_gradient[group.source]; })) {
      tallest = 0;
    }
    of_rows_ = Aligned<Real>(tallest * group.features);
    of_columns_ = Aligned<Real>(tallest * group.features);
    turned_ = Aligned<Real>(tallest * kPanel);
    of_scales_ = Aligned<Real>(group.scales_gradient ? group.features * kLanes : 0);
  }

  void compute(const Tile& tile, const Real* slopes, Index stride, double* by_scale) {
    const Index features = group_.features;
    if (group_.scales_gradient) std::fill_n(of_scales_.get(), features * kLanes, 0);
    for (Index first = 0; first < features; first += kDepth) {
      const Index end = std::min(first + kDepth, features);
      for_columns(tile, slopes, stride, first, end);
      if (result(tile.rows)) for_rows(tile, slopes, stride, first, end);
    }
    for (Index f = 0; f < features && group_.scales_gradient; ++f) {
      by_scale[f] += sum_of(load(of_scales_.get() + f * kLanes));
    }
  }

  // Each is called in its band's turn.
  void add_rows(const Tile& tile) const { add(tile.rows, of_rows_.get()); }
  void add_columns(const Tile& tile) const { add(tile.columns, of_columns_.get()); }

 private:
  const Problem& problem_;
  const Group& group_;
  Aligned<Real> of_rows_, of_columns_;  // as panels
  Aligned<Real> turned_, of_scales_;

  Real* result(const Band& band) const {
    return problem_.sides[band.side].points_gradient[group_.source];
  }

  void down(const Panels& others, Index height, const Real* own, Index first, Index end,
            const Real* strip, Real* out) const {
    with_form(group_.form, [&](auto how) {
      row_gradients<decltype(how)::value>(others, height, own, first, end, strip, out);
    });
  }

  void for_columns(const Tile& tile, const Real* slopes, Index stride, Index first, Index end) {
    const Panels rows = group_.panels(tile.rows.side, tile.rows.first);
    const Panels columns = group_.panels(tile.columns.side, tile.columns.first);
    for (Index column = 0; column < tile.columns.count; column += kPanel, slopes += stride) {
      const Index height = tile.height_at(column);
      const Real* own = columns.at(column, 0);
      if (result(tile.columns)) {
        down(rows, height, own, first, end, slopes, of_columns_.get() + column * group_.features);
      }
      if (!group_.scales_gradient) continue;
      const bool absolute = group_.metric == Metric::kAbsolute;
      (absolute ? scale_gradients<true> : scale_gradients<false>)(rows, height, own, first, end,
                                                                  slopes, of_scales_.get());
    }
  }

  // The same, with each panel of rows turned into a strip.
  void for_rows(const Tile& tile, const Real* slopes, Index stride, Index first, Index end) {
    const Panels rows = group_.panels(tile.rows.side, tile.rows.first);
    for (Index row = 0; row < tile.rows.count; row += kPanel) {
      const Index start = tile.diagonal ? row : 0, width = tile.columns.padded() - start;
      for (Index column = 0; column < width; column += kPanel) {
        transpose_square(slopes + (start + column) / kPanel * stride + row * kPanel,
                         turned_.get() + column * kPanel);
      }
      down(group_.panels(tile.columns.side, tile.columns.first + start), width, rows.at(row, 0),
           first, end, turned_.get(), of_rows_.get() + row * group_.features);
    }
  }

  // Adds panels to the band's rows of the result.
  void add(const Band& band, const Real* panels) const {
    if (!result(band)) return;
    const Index features = group_.features;
    const Real* factors = group_.row_factors.data();
    for (Index row = 0; row < band.count; row += kLanes) {
      const Real* panel = panels + row / kPanel * kPanel * features + row % kPanel;
      Real* out = result(band) + (band.first + row) * features;
      const Index rows = std::min<Index>(kLanes, band.count - row);
      for (Index f = 0; f < features; f += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load(panel + std::min(f + i, features - 1) * kPanel);
        }
        transpose(square);
        const Vec factor = load(factors + f);
        if (rows == kLanes && f + kLanes <= features) {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) add_to(out + i * features + f, square[i] * factor);
          continue;
        }
        Real edge[kLanes][kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(edge[i], square[i] * factor);
        for (Index i = 0; i < rows; ++i) {
          for (Index lane = 0; lane < kLanes && f + lane < features; ++lane) {
            out[i * features + f + lane] += edge[i][lane];
          }
        }
      }
    }
  }
};

}  // namespace jmmd
