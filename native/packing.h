// Getting a problem ready: each group's unit, origin and form of distance, and its rows in panels.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "microkernel.h"
#include "problem.h"
#include "threads.h"

namespace jmmd {

constexpr int kProbeRows = 9;
// The centred forms are off by a few roundings of the rows' distances from the origin. Past this,
// in bandwidths, absolute differences are taken instead. The Problem has the limit for squares.
constexpr double kMaxAbsoluteRadius = 64;
constexpr Index kFewFeatures = 3;         // up to here, differences are as quick
constexpr Index kCellsPerTask = 1 << 15;  // of the rows that are surveyed or packed at a time

struct Term {
  Profile profile;
  Shape shape;
  Real weight;
  Real stretch;       // from the group's distance to q
  Real slope_weight;  // from dk / dq to the slope in the group's distance
};

// A group's rows are packed as (x - origin) * inverse. For differences the origin is 0 and the
// inverse a power of two, so that no digit is lost, and `residual` has the rest of each feature's
// scale.
struct Group : GroupLayout {
  Metric metric;
  Form form;
  Index features;
  double slope_unit = 1;                        // kept out of the slopes, which it could underflow
  std::vector<Real> origin, inverse, residual;  // padded with zeros to whole vectors
  std::vector<Real> row_factors;                // that `row_gradients` leaves out
  std::vector<Aligned<Real>> cells, norms;      // for each side

  Panels panels(int side, Index row) const {
    return {cells[side].get() + row * features, norms[side].get() + row, features};
  }
};

// A side's entries for each row, padded to whole panels.
struct Margin {
  std::vector<Real> weights, cotangents, offsets;
  std::vector<Bits> units, strata;
};

template <class V>
JMMD_INLINE V median_of_three(V a, V b, V c) {
  return maximum(minimum(a, b), minimum(maximum(a, b), c));
}

// A value near the median of nine.
template <class At>
JMMD_INLINE Vec typical(At at) {
  return median_of_three(median_of_three(at(0), at(3), at(6)), median_of_three(at(1), at(4), at(7)),
                         median_of_three(at(2), at(5), at(8)));
}

inline double power_of_two_below(double value) {
  const double usable = std::clamp<double>(value, Limits::min(), 1 / Limits::min());
  return std::ldexp(1.0, std::ilogb(usable));
}

class Packed {
 public:
  std::vector<Term> terms;
  std::vector<Group> groups;
  std::vector<Margin> margins;
  bool sound = true;  // whether all rows are finite and all parameters in range

  Packed(const Problem& problem, const Pool& pool) : problem_(problem), pool_(pool) {
    for (const Side& side : problem.sides) margins.push_back(margin_of(side));
    terms.resize(problem.terms.size());
    groups.resize(problem.groups.size());
    probe_ = probe_of(0);
    for (std::size_t i = 0; i < groups.size() && sound; ++i) {
      static_cast<GroupLayout&>(groups[i]) = problem.groups[i];
      prepare(groups[i]);
    }
  }

 private:
  // How far the rows lie from the origin.
  struct Survey {
    Real radius = 0;  // in the group's metric, after scaling by the inverse
    Real reach = 0;   // of the farthest cell
    bool finite = true;
  };

  const Problem& problem_;
  const Pool& pool_;
  using Probe = std::array<Index, kProbeRows>;
  Probe probe_;  // rows of the first side

  Real parameter(int term, Parameter which) const {
    return problem_.parameters[term * kParameters + which];
  }

  const Real* row_of(const Group& group, int side, Index row) const {
    return problem_.sides[side].points[group.source] + row * group.features;
  }

  static Margin margin_of(const Side& side) {
    const auto padded = [&](auto& to, const auto* from) {
      if (!from) return;
      to.resize(rounded_up(side.count, kPanel));
      std::copy_n(from, side.count, to.begin());
    };
    Margin margin;
    padded(margin.weights, side.weights);
    if (!side.weights) {
      margin.weights.resize(rounded_up(side.count, kPanel));
      std::fill_n(margin.weights.begin(), side.count, Real(1) / side.count);
    }
    padded(margin.cotangents, side.sums_cotangent);
    padded(margin.offsets, side.offsets);
    padded(margin.units, side.units);
    padded(margin.strata, side.strata);
    return margin;
  }

  // Rows that count, spread over a side.
  Probe probe_of(int side) const {
    const std::vector<Real>& weights = margins[side].weights;
    const Index size = weights.size() - std::count(weights.begin(), weights.end(), 0);
    const Index step = std::max<Index>(size / kProbeRows, 1);
    Probe found = {};
    Index taken = 0;
    for (Index row = 0, rank = 0; row < Index(weights.size()) && taken < kProbeRows; ++row) {
      if (weights[row] != 0 && rank++ == taken * step) found[taken++] = row;
    }
    for (Index i = taken; i < kProbeRows && taken; ++i) found[i] = found[i % taken];
    return found;
  }

  // As `flattened_by_rounding` in jmmd/_numerics.py.
  bool is_flattened(const Group& group, int side, Real narrowest) const {
    const Probe probe = side ? probe_of(side) : probe_;
    Vec coarse_columns = {}, varying = {};
    for (Index f = 0; f < group.features; f += kLanes) {
      const Index lanes = group.features - f;
      const Vec bandwidth = group.scales ? load_some(group.scales + f, lanes) : splat(narrowest);
      const auto cell = [&](int i) { return load_some(row_of(group, side, probe[i]) + f, lanes); };
      const auto coarse = [&](Vec x) { return absolute(x) * (Limits::epsilon() / 2) > bandwidth; };
      const Vec centre = typical(cell), counted = where(coarse(centre), splat(1));
      coarse_columns += counted;
      for (int i = 0; i < kProbeRows; ++i) {
        varying += where(coarse(cell(i)) & (cell(i) != centre), counted);
      }
    }
    return sum_of(coarse_columns) == group.features || sum_of(varying) > 0;
  }

  void prepare(Group& group) {
    const Profile first = problem_.terms[group.first_term].profile;
    group.metric = metric_of(first);
    group.features = group.metric == Metric::kNone ? 0 : problem_.features[group.source];
    const auto [narrowest, widest] = checked_scales(group);
    if (!sound) return;

    // The narrowest kernel sets the unit, short of overflowing the widest one's distances.
    const bool radial = group.metric != Metric::kInner;
    double unit = radial ? power_of_two_below(std::max(narrowest, 1e-9 * widest)) : 1;
    const Index padded = rounded_up(group.features, kLanes);
    group.origin.resize(padded);
    group.inverse.resize(padded);
    for (Index f = 0; f < padded; f += kLanes) {
      store(&group.origin[f], typical([&](int i) {
        return load_some(row_of(group, 0, probe_[i]) + f, group.features - f);
      }));
    }
    for (Index f = 0; f < group.features; ++f) {
      group.inverse[f] = group.scales ? 1 / group.scales[f] : Real(1 / unit);
    }

    for (std::size_t side = 0; side < margins.size() && problem_.checks_steps; ++side) {
      if (has_bandwidth(first) && is_flattened(group, side, narrowest)) return void(sound = false);
    }
    const Survey survey = surveyed(group);
    if (!(sound = survey.finite)) return;
    // Squares of far rows then fit, and those of near ones have most of the range.
    if (first == Profile::kEnergy) unit = power_of_two_below(std::ldexp(survey.reach, -20));
    const double bandwidths = group.scales ? 1 : unit / narrowest;
    const double radius = survey.radius * bandwidths;
    if (group.metric == Metric::kInner) {
      group.form = Form::kInner;
    } else if (group.metric == Metric::kAbsolute) {
      const bool near = radius < kMaxAbsoluteRadius && group.features > kFewFeatures;
      group.form = near ? Form::kFromMaxima : Form::kAbsolutes;
    } else if (radius * bandwidths < problem_.max_squared_radius &&
               group.features > kFewFeatures && !has_kink(first)) {
      group.form = Form::kFromNorms;
    } else {
      group.form = group.scales ? Form::kWeightedSquares : Form::kSquares;
    }

    set_scaling(group, unit);
    for (int i = group.first_term; i < group.end_term; ++i) set_term(group, i, unit);
    pack(group);
  }

  // The least and the greatest of the group's scales.
  std::pair<double, double> checked_scales(const Group& group) {
    double least = Limits::max(), most = 0;
    const auto see = [&](double scale) {
      sound &= scale > 0 && std::isfinite(scale);
      least = std::min(least, scale);
      most = std::max(most, scale);
    };
    for (int i = group.first_term; i < group.end_term; ++i) {
      see(parameter(i, kScale));
      for (const Real value : {parameter(i, kWeight), parameter(i, kShape)}) {
        sound &= value >= 0 && std::isfinite(value);
      }
      sound &= problem_.terms[i].profile != Profile::kRational || parameter(i, kShape) > 0;
    }
    if (group.scales) std::for_each(group.scales, group.scales + group.features, see);
    return {least, most};
  }

  // Calls task(side, first row, end row) for runs of whole panels that cover all sides.
  template <class Task>
  void for_each_run(const Group& group, Task task) const {
    const Index height = rounded_up(divided_up(kCellsPerTask, group.features + 1), kPanel);
    std::vector<std::pair<int, Index>> runs;
    Index cells = 0;
    for (std::size_t side = 0; side < problem_.sides.size(); ++side) {
      const Index count = problem_.sides[side].count;
      for (Index row = 0; row < count; row += height) runs.emplace_back(side, row);
      cells += count * group.features;
    }
    pool_.for_each(runs.size(), cells / kCellsPerTask, [&](Index i) {
      const auto [side, row] = runs[i];
      task(side, row, std::min(row + height, problem_.sides[side].count));
    });
  }

  Survey surveyed(const Group& group) const {
    Survey whole;
    std::mutex lock;
    const Real *origin = group.origin.data(), *inverse = group.inverse.data();
    const Index features = group.features;
    const bool squared = group.metric != Metric::kAbsolute;
    for_each_run(group, [&](int side, Index first, Index end) {
      Vec reach = {}, zeros = {};
      Real radius = 0;
      for (Index row = first; row < end; row += kAcross) {
        Vec norms[kAcross] = {}, checks[kAcross] = {};
        for (Index f = 0; f < features; f += kLanes) {
          for (int i = 0; i < kAcross; ++i) {
            const Vec x =
                load_some(row_of(group, side, std::min(row + i, end - 1)) + f, features - f);
            const Vec offset = x - load(origin + f), z = offset * load(inverse + f);
            checks[i] += x * 0;
            reach = maximum(reach, absolute(offset));
            norms[i] += squared ? z * z : absolute(z);
          }
        }
        for (int i = 0; i < kAcross; ++i) {
          zeros += checks[i];
          radius = std::max(radius, sum_of(norms[i]));
        }
      }
      const std::lock_guard<std::mutex> guard(lock);
      whole.radius = std::max(whole.radius, radius);
      whole.reach = std::max(whole.reach, largest_of(reach));
      whole.finite &= sum_of(zeros) == 0;
    });
    return whole;
  }

  void set_scaling(Group& group, double unit) const {
    const Index padded = group.origin.size();
    group.residual.assign(padded, 1);
    group.row_factors.resize(padded);
    if (!is_centred(group.form)) {
      group.origin.assign(padded, 0);
      for (Index f = 0; f < group.features; ++f) {
        const double own = group.scales ? power_of_two_below(group.scales[f]) : unit;
        group.inverse[f] = 1 / own;
        if (group.scales) group.residual[f] = own / group.scales[f];
      }
    }
    if (problem_.terms[group.first_term].profile == Profile::kEnergy) {
      group.slope_unit = unit * parameter(group.first_term, kWeight);
    }
    for (Index f = 0; f < group.features; ++f) {
      const double residual = group.residual[f];
      const double slope = group.metric == Metric::kSquared ? 2 * residual * residual : residual;
      group.row_factors[f] = group.slope_unit * group.inverse[f] * slope;
    }
  }

  void set_term(const Group& group, int number, double unit) {
    const auto [kind, degree] = problem_.terms[number];
    Term& term = terms[number];
    term.profile = kind;
    term.weight = parameter(number, kWeight);
    term.shape = {parameter(number, kLevel), parameter(number, kShape), degree};
    const double scale = parameter(number, kScale), ratio = group.scales ? 1 : unit / scale;
    const double stretch = group.metric == Metric::kSquared ? ratio * ratio : ratio;
    term.stretch =
        group.metric == Metric::kInner ? scale : stretch_of(kind) * std::min<double>(stretch, kFar);
    term.slope_weight = term.weight * term.stretch;
    if (kind == Profile::kEnergy) {
      term.stretch = term.slope_weight = 1;
      term.shape.parameter = unit;
    }
    if (problem_.chooses_levels) {
      term.shape.level = 0;
      const Vec q = typical_distance(group) * term.stretch;
      with_profile(kind, [&](auto known) {
        term.shape.level = profile<decltype(known)::value>(q, term.shape).value[0];
      });
    }
  }

  // Between neighbours in the probe.
  Vec typical_distance(const Group& group) const {
    Real found[kProbeRows];
    for (int i = 0; i < kProbeRows; ++i) {
      const Real *a = row_of(group, 0, probe_[i]),
                 *b = row_of(group, 0, probe_[(i + 1) % kProbeRows]);
      Vec sum = {};
      for (Index f = 0; f < group.features; f += kLanes) {
        const Vec x = load_some(a + f, group.features - f),
                  y = load_some(b + f, group.features - f);
        const Vec step = (x - y) * load(&group.inverse[f]) * load(&group.residual[f]);
        if (group.metric == Metric::kInner)
          sum += x * y;
        else
          sum += group.metric == Metric::kSquared ? step * step : absolute(step);
      }
      found[i] = std::min(sum_of(sum), Limits::max());
    }
    return typical([&](int i) { return splat(found[i]); });
  }

  // Padding repeats the last row. Cells are clipped, so that no difference of two overflows.
  void pack(Group& group) const {
    const Index features = group.features;
    for (const Side& side : problem_.sides) {
      const Index rows = rounded_up(side.count, kPanel);
      group.cells.emplace_back(rows * features);
      group.norms.emplace_back(rows + kSpareRows);
      std::fill_n(group.norms.back().get() + rows, kSpareRows, 0);
    }
    const Vec limit = splat(group.metric == Metric::kInner ? Limits::max() : Limits::max() / 2);
    for_each_run(group, [&](int side, Index first, Index end) {
      for (Index row = first; row < rounded_up(end, kPanel); row += kLanes) {
        Real* panel = group.cells[side].get() + row / kPanel * kPanel * features + row % kPanel;
        const Real* rows[kLanes];
        for (int i = 0; i < kLanes; ++i) rows[i] = row_of(group, side, std::min(row + i, end - 1));
        Vec norms = {};
        for (Index f = 0; f < features; f += kLanes) {
          const Vec origin = load(&group.origin[f]), inverse = load(&group.inverse[f]);
          Vec square[kLanes], part = {};
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            const Vec z = (load_some(rows[i] + f, features - f) - origin) * inverse;
            square[i] = minimum(maximum(z, -limit), limit);
          }
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) {
            if (f + i < features) store(panel + (f + i) * kPanel, square[i]);
            part += square[i] * (group.form == Form::kFromMaxima ? splat(-1) : square[i]);
          }
          norms += part;
        }
        store(group.norms[side].get() + row, norms);
      }
    });
  }
};

}  // namespace jmmd
