// One sum over pairs of rows, as plain pointers. What is not given, or not wanted, is null.
#pragma once

#include <algorithm>
#include <vector>

#include "profiles.h"

namespace jmmd {

// The columns of Problem::parameters. A term is weight (profile(distance / scale) - level).
enum Parameter { kWeight, kScale, kShape, kLevel, kParameters };

struct TermLayout {
  Profile profile;
  int degree;
};

// Terms that share one distance.
struct GroupLayout {
  int source;  // which of a side's matrices holds their rows
  int first_term, end_term;
  const Real* scales = nullptr;  // a bandwidth for each feature, if the one term has such
  Real* scales_gradient = nullptr;
};

// One sample.
struct Side {
  Index rows = 0;
  Index count = 0;                  // the rows after these are padding, and get 0 in every result
  std::vector<const Real*> points;  // a matrix for each source
  const Real* weights = nullptr;    // 1 / count each, if null
  const std::int32_t* units = nullptr;   // pairs within one do not count
  const std::int32_t* strata = nullptr;  // only pairs within one count
  const std::int32_t* cells = nullptr;   // of the table
  const Real* offsets = nullptr;         // both rows' are subtracted from the last factor
  const Real* sums_cotangent = nullptr;

  Real* sums = nullptr;  // for each row, the weighted sum of k over the other side
  std::vector<Real*> points_gradient;
  Real* weights_gradient = nullptr;

  bool moves() const {
    return std::any_of(points_gradient.begin(), points_gradient.end(), [](Real* at) { return at; });
  }
};

// The pairs of a row of one side and a row of another, or of the same.
struct Block {
  int first, second;
};

// With `factors`, the result is `total`, and the gradients are of that. Otherwise there is one
// block, and either the results are its `sums`, `square` and `table`, or their cotangents give the
// gradients.
struct Problem {
  std::vector<TermLayout> terms;
  std::vector<GroupLayout> groups;
  std::vector<Index> features;  // of each source
  const Real* parameters = nullptr;
  bool chooses_levels = false;    // whether to choose the levels here, where they are known to cancel
  bool checks_steps = false;  // whether rows that rounding has flattened make the results NaN
  // In bandwidths from the origin. Past it, squared distances are taken from differences.
  double max_squared_radius = 0;

  std::vector<Side> sides;
  std::vector<Block> blocks;
  bool distinct = false;  // whether a row's pair with itself is left out
  Index cells = 0;
  // 1, or the number of terms if each is a kernel of its own. `sums`, `square` and `table` then
  // have a first axis of members, and there are no gradients.
  Index members = 1;
  // If not 0, k is the sum of the terms before this one, times the sum of the rest. Each source
  // belongs to one factor.
  int second_factor = 0;

  const Real* factors = nullptr;  // for each block
  const Real* square_cotangent = nullptr;
  const Real* table_cotangent = nullptr;

  Real* total = nullptr;   // the sum over the blocks of the factor times the weighted sum of k
  Real* square = nullptr;  // the weighted sum of k^2
  Real* table = nullptr;   // [cell][cell]
  Real* factors_gradient = nullptr;
  Real* parameters_gradient = nullptr;

  bool pulls_back() const { return sides[0].sums_cotangent || table_cotangent; }
};

}  // namespace jmmd
