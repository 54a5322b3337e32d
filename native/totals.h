// The sums that tiles add to, in float64, and how they become the problem's results.
#pragma once

#include <algorithm>
#include <vector>

#include "packing.h"
#include "schedule.h"

namespace jmmd {

// Where each sum over all pairs lies in a list of them.
struct Slots {
  Index square, parameters, size;  // the blocks' own sums come first
  std::vector<Index> scales;       // for each group

  explicit Slots(const Problem& problem)
      : square(problem.blocks.size()),
        parameters(square + problem.members),
        size(parameters + kParameters * problem.terms.size()) {
    for (const GroupLayout& group : problem.groups) {
      scales.push_back(size);
      if (group.scales_gradient) size += problem.features[group.source];
    }
  }
};

// Sets every result to one value.
inline void fill_results(const Problem& problem, Real value) {
  const auto fill = [&](Real* result, Index size) {
    if (result) std::fill_n(result, size, value);
  };
  for (const Side& side : problem.sides) {
    fill(side.sums, problem.members * side.rows);
    fill(side.weights_gradient, side.rows);
    for (std::size_t i = 0; i < problem.features.size(); ++i) {
      fill(side.points_gradient[i], side.rows * problem.features[i]);
    }
  }
  for (const GroupLayout& group : problem.groups) {
    fill(group.scales_gradient, problem.features[group.source]);
  }
  fill(problem.total, 1);
  fill(problem.square, problem.members);
  fill(problem.table, problem.members * problem.cells * problem.cells);
  fill(problem.factors_gradient, problem.blocks.size());
  fill(problem.parameters_gradient, kParameters * problem.terms.size());
}

// Each part belongs to one band or one copy of the table, and is guarded by its turnstile.
class Totals {
 public:
  const Slots slots;

  Totals(const Problem& problem, const Schedule& schedule)
      : slots(problem),
        problem_(problem),
        entries_(problem.members * problem.cells * problem.cells),
        by_band_(schedule.bands() * slots.size),
        tables_(schedule.table_copies() * entries_) {
    for (const Side& side : problem.sides) {
      by_row_.emplace_back(side.sums || side.weights_gradient ? problem.members * side.count : 0);
    }
  }

  double* of_band(const Band& band) { return &by_band_[band.number * slots.size]; }
  double* of_table(const Tile& tile) { return &tables_[tile.table_copy * entries_]; }
  // A side's `sums` or its `weights_gradient`, which no problem wants both of. Null if neither.
  double* of_rows(const Band& band, Index member = 0) {
    if (by_row_[band.side].empty()) return nullptr;
    return &by_row_[band.side][member * problem_.sides[band.side].count + band.first];
  }

  void write(const Packed& packed) {
    add_copies(by_band_, slots.size);
    const double* sums = by_band_.data();
    double total = 0;
    for (std::size_t i = 0; i < problem_.blocks.size(); ++i) {
      if (problem_.total) total += problem_.factors[i] * sums[i];
      if (problem_.factors_gradient) problem_.factors_gradient[i] = sums[i];
    }
    if (problem_.total) *problem_.total = total;
    if (problem_.square) std::copy_n(sums + slots.square, problem_.members, problem_.square);
    for (std::size_t i = 0; i < by_row_.size(); ++i) {
      const Side& side = problem_.sides[i];
      Real* out = side.sums ? side.sums : side.weights_gradient;
      for (Index member = 0; out && member < problem_.members; ++member) {
        std::copy_n(&by_row_[i][member * side.count], side.count, out + member * side.rows);
      }
    }
    for (std::size_t i = 0; i < packed.groups.size(); ++i) {
      write_gradients(packed.groups[i], sums + slots.parameters, sums + slots.scales[i]);
    }
    if (problem_.table) write_table();
  }

 private:
  const Problem& problem_;
  const Index entries_;
  std::vector<double> by_band_, tables_;
  std::vector<std::vector<double>> by_row_;

  // Into the first of them.
  static void add_copies(std::vector<double>& copies, std::size_t size) {
    for (std::size_t start = size; start < copies.size(); start += size) {
      for (std::size_t i = 0; i < size; ++i) copies[i] += copies[start + i];
    }
  }

  // Tiles gave each term's derivatives without its weight, and the scale's as one in log q.
  void write_gradients(const Group& group, const double* by_term, const double* by_feature) const {
    const double power = group.metric == Metric::kSquared ? -2
                         : group.metric == Metric::kInner ? 1
                                                          : -1;
    for (int i = group.first_term; i < group.end_term && problem_.parameters_gradient; ++i) {
      const Real* given = problem_.parameters + i * kParameters;
      const double* found = by_term + i * kParameters;
      Real* out = problem_.parameters_gradient + i * kParameters;
      out[kWeight] = found[kWeight];
      out[kScale] = found[kScale] * given[kWeight] * power / given[kScale];
      out[kShape] = found[kShape] * given[kWeight];
    }
    for (Index f = 0; f < group.features && group.scales_gradient; ++f) {
      const double residual = std::pow(group.residual[f], -power);
      group.scales_gradient[f] = by_feature[f] * residual * power / group.scales[f];
    }
  }

  void write_table() {
    add_copies(tables_, entries_);
    const bool symmetric = problem_.sides.size() == 1;
    const Index cells = problem_.cells;
    for (Index start = 0; start < entries_; start += cells * cells) {
      const double* half = &tables_[start];
      for (Index i = 0; i < cells; ++i) {
        for (Index j = 0; j < cells; ++j) {
          const double mirrored = symmetric ? half[j * cells + i] : 0;
          problem_.table[start + i * cells + j] = half[i * cells + j] + mirrored;
        }
      }
    }
  }
};

}  // namespace jmmd
