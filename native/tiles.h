// One thread's work on one tile at a time, and `solve`, which shares out a whole problem.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "chunks.h"
#include "gradients.h"
#include "table.h"
#include "totals.h"

namespace jmmd {

// All memory is taken at the start, so that a tile that has drawn its tickets cannot fail.
class Worker {
 public:
  Worker(const Problem& problem, const Packed& packed, Schedule& schedule, Totals& totals)
      : problem_(problem),
        packed_(packed),
        schedule_(schedule),
        totals_(totals),
        tallest_(schedule.tallest()),
        wanted_(wanted_for(problem.sides.front(), problem.sides.back())),
        by_row_(problem.members * tallest_ * kLanes),
        by_column_(problem.members * tallest_),
        sums_(totals.slots.size),
        chunks_((kFixedChunks + packed.groups.size()) * kChunk),
        parameter_slopes_(wanted_ == Wanted::kParameterSlopes ? packed.terms.size() : 0) {
    for (const Group& group : packed.groups) {
      strips_.emplace_back((keeps_strips() ? tallest_ / kPanel : 1) * strip_size());
      if (wanted_ != Wanted::kValues) gradients_.emplace_back(problem, group, tallest_);
    }
    if (problem.table) table_.emplace(problem, tallest_);
    std::fill_n(scratch(kZeros), kChunk, 0);
  }

  void visit(const Tile& tile) {
    wanted_ = wanted_for(problem_.sides[tile.rows.side], problem_.sides[tile.columns.side]);
    stride_ = keeps_strips() ? strip_size() : 0;
    std::fill(sums_.begin(), sums_.end(), 0);
    for (Index member = 0; member < problem_.members; ++member) {
      std::fill_n(by_column(member), tile.columns.padded(), 0);
      if (totals_.of_rows(tile.rows)) std::fill_n(by_row(member), tile.rows.padded() * kLanes, 0);
    }
    if (table_) table_->begin(tile);
    const Index width = tile.columns.padded(), slab = stride_ ? width : kPanel;
    for (Index start = 0; start < width; start += slab) {
      measure_all_but_last_features(tile, start, start + slab);
      for (Index column = start; column < start + slab; column += kPanel) visit_strip(tile, column);
    }
    for (std::size_t i = 0; i < gradients_.size() && wanted_ != Wanted::kValues; ++i) {
      gradients_[i].compute(tile, strips_[i].get(), stride_,
                            sums_.data() + totals_.slots.scales[i]);
    }
    hand_in(tile);
  }

 private:
  enum Scratch { kZeros, kValues, kFactor, kCoefficients, kFixedChunks };  // then groups' slopes

  const Problem& problem_;
  const Packed& packed_;
  Schedule& schedule_;
  Totals& totals_;
  const Index tallest_;
  Wanted wanted_;     // of the tile at hand; at first, of any
  Index stride_ = 0;  // between the strips of the tile at hand
  // For each group: distances, which become slopes.
  std::vector<Aligned<Real>> strips_;
  Aligned<Real> by_row_, by_column_;  // a vector for each row, and a number for each column
  std::vector<double> sums_;
  Aligned<Real> chunks_;
  Aligned<ParameterSlopes> parameter_slopes_;
  std::vector<Gradients> gradients_;
  std::optional<TableAdder> table_;

  // For the pairs of these two sides. The block of a sample that has no gradient may need no
  // slopes.
  Wanted wanted_for(const Side& a, const Side& b) const {
    if (problem_.parameters_gradient) return Wanted::kParameterSlopes;
    bool slopes = a.moves() || b.moves();
    for (const GroupLayout& group : problem_.groups) slopes |= group.scales_gradient != nullptr;
    return slopes ? Wanted::kSlopes : Wanted::kValues;
  }

  // Otherwise each strip is finished before the next is begun, and takes its place.
  bool keeps_strips() const {
    const auto deep = [](const Group& group) { return group.features > kDepth; };
    return wanted_ != Wanted::kValues ||
           std::any_of(packed_.groups.begin(), packed_.groups.end(), deep);
  }

  Index strip_size() const { return (tallest_ + kSpareRows) * kPanel; }

  Real* scratch(Index number) const { return chunks_.get() + number * kChunk; }

  Real* by_row(Index member) const { return by_row_.get() + member * tallest_ * kLanes; }
  Real* by_column(Index member) const { return by_column_.get() + member * tallest_; }

  Real* entries(std::size_t group, Index column, Index row = 0) const {
    return strips_[group].get() + column / kPanel * stride_ + row * kPanel;
  }

  static Index last_features(const Group& group) {
    return std::max<Index>(group.features - 1, 0) / kDepth * kDepth;
  }

  void measure(const Tile& tile, std::size_t number, Index column, Index first) const {
    const Group& group = packed_.groups[number];
    with_form(group.form, [&](auto how) {
      distances<decltype(how)::value>(
          group.features, group.panels(tile.rows.side, tile.rows.first), tile.height_at(column),
          group.panels(tile.columns.side, tile.columns.first), column, first,
          std::min(kDepth, group.features - first), group.residual.data(), entries(number, column));
    });
  }

  void measure_all_but_last_features(const Tile& tile, Index start, Index end) const {
    for (std::size_t i = 0; i < strips_.size(); ++i) {
      for (Index first = 0; first < last_features(packed_.groups[i]); first += kDepth) {
        for (Index column = start; column < end; column += kPanel) measure(tile, i, column, first);
      }
    }
  }

  void visit_strip(const Tile& tile, Index column) {
    for (std::size_t i = 0; i < strips_.size(); ++i) {
      measure(tile, i, column, last_features(packed_.groups[i]));
    }
    const Index whole = tile.diagonal ? column : tile.rows.padded();
    for (Index top = 0; top < whole; top += kChunkRows) {
      visit_chunk(tile, {top, std::min(kChunkRows, whole - top), column, 1});
    }
    if (tile.diagonal) visit_chunk(tile, {column, kPanel, column, 0.5});
  }

  // Whether a chunk needs no more than `add_only_term` does.
  bool is_plain(const Tile& tile, const Chunk& chunk) const {
    const Side& side = problem_.sides[0];
    return problem_.total && packed_.terms.size() == 1 && wanted_ != Wanted::kParameterSlopes &&
           chunk.share == 1 && !side.units && !side.strata && !side.offsets &&
           !totals_.of_rows(tile.rows);
  }

  void visit_plain_chunk(const Tile& tile, const Chunk& chunk) {
    Edges<Real> weights(packed_.margins[tile.rows.side].weights,
                        packed_.margins[tile.columns.side].weights, tile, chunk);
    for (Vec& weight : weights.columns) weight *= factor(tile);
    const Term& term = packed_.terms[0];
    with_profile(term.profile, [&](auto kind) {
      constexpr Profile kKind = decltype(kind)::value;
      (wanted_ == Wanted::kSlopes
           ? add_only_term<kKind, true>
           : add_only_term<kKind, false>)(term, chunk.height, weights.rows, weights.columns,
                                          entries(0, chunk.column, chunk.top),
                                          by_column_.get() + chunk.column);
    });
  }

  void visit_chunk(const Tile& tile, const Chunk& chunk) {
    if (is_plain(tile, chunk)) return visit_plain_chunk(tile, chunk);
    for (Index member = 0; member < problem_.members; ++member) visit_member(tile, chunk, member);
  }

  void visit_member(const Tile& tile, const Chunk& chunk, Index member) {
    if (wanted_ == Wanted::kValues)
      evaluate<Wanted::kValues>(tile, chunk, member);
    else if (wanted_ == Wanted::kSlopes)
      evaluate<Wanted::kSlopes>(tile, chunk, member);
    else
      evaluate<Wanted::kParameterSlopes>(tile, chunk, member);
    mask(problem_, packed_, tile, chunk, scratch(kValues));

    Edges<Real> weights(packed_.margins[tile.rows.side].weights,
                        packed_.margins[tile.columns.side].weights, tile, chunk);
    if (problem_.pulls_back()) {
      pull_back(tile, chunk, weights);
    } else if (table_) {
      const Real squares = table_->add(member, chunk, scratch(kValues), weights);
      sums_[totals_.slots.square + member] += orders(tile) * squares;
    } else {
      add_up(tile, chunk, weights, member);
    }
    if (wanted_ != Wanted::kValues) differentiate(tile, chunk);
  }

  // Leaves the kernel's values in one chunk, and its slope in each group's distance in another.
  template <Wanted What>
  void evaluate(const Tile& tile, const Chunk& chunk, int member) {
    const int end = problem_.members > 1 ? member + 1 : packed_.terms.size();
    for (std::size_t i = 0; i < strips_.size(); ++i) {
      const Group& group = packed_.groups[i];
      Real *distances = entries(i, chunk.column, chunk.top), *slopes = scratch(kFixedChunks + i);
      if (is_centred(group.form)) clear_diagonal(chunk, distances);
      const int last = std::min(group.end_term, end);
      const int first = in_second_factor(group.first_term) ? problem_.second_factor : member;
      Real* values = scratch(in_second_factor(group.first_term) ? kFactor : kValues);
      for (int number = std::max(group.first_term, member); number < last; ++number) {
        const Term& term = packed_.terms[number];
        with_profile(term.profile, [&](auto kind) {
          add_term<decltype(kind)::value, What>(
              term, distances, chunk.size(), number > first ? values : scratch(kZeros), values,
              number > group.first_term ? slopes : scratch(kZeros), slopes,
              parameter_slopes_.get() + (What == Wanted::kParameterSlopes ? number : 0));
        });
      }
    }
    if (problem_.sides[0].offsets) subtract_offsets(tile, chunk);
    if (problem_.second_factor) multiply_factors<What>(chunk);
  }

  void subtract_offsets(const Tile& tile, const Chunk& chunk) {
    const Edges<Real> offsets(packed_.margins[tile.rows.side].offsets,
                              packed_.margins[tile.columns.side].offsets, tile, chunk);
    update(scratch(problem_.second_factor ? kFactor : kValues), chunk.height,
           [&](Index row, int v, Vec k) { return k - (offsets.rows[row] + offsets.columns[v]); });
  }

  bool in_second_factor(int term) const {
    return problem_.second_factor && term >= problem_.second_factor;
  }

  // The product rule: each factor's slopes are multiplied by the other's values.
  template <Wanted What>
  void multiply_factors(const Chunk& chunk) {
    const auto multiply = [&](Real* entries, int term) {
      const Real* other = scratch(in_second_factor(term) ? kValues : kFactor);
      update(entries, chunk.height, [&](Index row, int v, Vec entry) {
        return entry * load(other + row * kPanel + v * kLanes);
      });
    };
    for (std::size_t i = 0; i < strips_.size() && What != Wanted::kValues; ++i) {
      multiply(scratch(kFixedChunks + i), packed_.groups[i].first_term);
    }
    for (std::size_t i = 0; i < packed_.terms.size() && What == Wanted::kParameterSlopes; ++i) {
      ParameterSlopes& slopes = parameter_slopes_.get()[i];
      for (Real* own : {slopes.by_weight, slopes.by_log_q, slopes.by_shape}) multiply(own, i);
    }
    multiply(scratch(kValues), 0);
  }

  // How many ordered pairs each of the tile's pairs stands for.
  static Real orders(const Tile& tile) { return tile.symmetric ? 2 : 1; }

  // What the sums for each row and column are multiplied by.
  Real factor(const Tile& tile) const {
    return problem_.factors ? orders(tile) * problem_.factors[tile.block] : 1;
  }

  // The weighted sums of the values. For the gradient of a total, also each value's coefficient in
  // it.
  void add_up(const Tile& tile, const Chunk& chunk, const Edges<Real> weights, Index member) {
    const Real* values = scratch(kValues);
    Real* columns = by_column(member) + chunk.column;
    sum_columns(
        values, chunk.height, [&](Index row, int, Vec k) { return weights.rows[row] * k; },
        [&](int v, Vec sum) { add_to(columns + v * kLanes, chunk.share * sum); });
    const Vec across[] = {chunk.share * weights.columns[0], chunk.share * weights.columns[1]};
    if (totals_.of_rows(tile.rows)) {
      Real* rows = by_row(member) + chunk.top * kLanes;
      for (Index row = 0; row < chunk.height; ++row) {
        const Real* k = values + row * kPanel;
        add_to(rows + row * kLanes, load(k) * across[0] + load(k + kLanes) * across[1]);
      }
    }
    if (problem_.square) {
      Vec squares = {};
      sum_columns(
          values, chunk.height, [&](Index row, int, Vec k) { return weights.rows[row] * k * k; },
          [&](int v, Vec sum) { squares += sum * across[v]; });
      sums_[totals_.slots.square + member] += orders(tile) * sum_of(squares);
    }
    if (wanted_ == Wanted::kValues) return;
    const Vec scaled[] = {factor(tile) * across[0], factor(tile) * across[1]};
    update(scratch(kCoefficients), chunk.height,
           [&](Index row, int v, Vec) { return weights.rows[row] * scaled[v]; });
  }

  // With cotangents p and q of the rows' and the columns' sums, s of the square and t of a pair's
  // entries in the table, a pair adds k (p w' + w q + w w' (s k + t)) to what is differentiated.
  void pull_back(const Tile& tile, const Chunk& chunk, const Edges<Real> weights) {
    Real* coefficients = scratch(kCoefficients);
    const Real* values = scratch(kValues);
    const Margin &a = packed_.margins[tile.rows.side], &b = packed_.margins[tile.columns.side];
    const bool of_table = problem_.table_cotangent;
    if (of_table) gather_table_cotangents(tile, chunk, coefficients);
    const Real* tables = of_table ? coefficients : scratch(kZeros);
    const Real square = problem_.square_cotangent ? orders(tile) * *problem_.square_cotangent : 0;
    Edges<Real> cotangents = weights;
    if (of_table) {
      cotangents.rows = scratch(kZeros);
      std::fill_n(cotangents.columns, kAcross, Vec{});
    } else {
      cotangents = Edges<Real>(a.cotangents, b.cotangents, tile, chunk);
    }
    const Real share = chunk.share;
    if (totals_.of_rows(tile.rows) || totals_.of_rows(tile.columns)) {
      Real* rows = totals_.of_rows(tile.rows) ? by_row_.get() + chunk.top * kLanes : nullptr;
      sum_columns(
          values, chunk.height,
          [&](Index row, int v, Vec k) {
            const Vec both = square * k + load(tables + row * kPanel + v * kLanes);
            const Vec for_row = share * k * (weights.columns[v] * both + cotangents.columns[v]);
            if (rows) add_to(rows + row * kLanes, for_row);
            return k * (weights.rows[row] * both + cotangents.rows[row]);
          },
          [&](int v, Vec sum) {
            add_to(by_column_.get() + chunk.column + v * kLanes, share * sum);
          });
    }
    update(coefficients, chunk.height, [&](Index row, int v, Vec) {
      const Index at = row * kPanel + v * kLanes;
      const Vec both = 2 * square * load(values + at) + load(tables + at);
      const Vec by_weight = weights.columns[v] * both + cotangents.columns[v];
      return share * (weights.rows[row] * by_weight + cotangents.rows[row] * weights.columns[v]);
    });
  }

  void gather_table_cotangents(const Tile& tile, const Chunk& chunk, Real* out) const {
    const Index cells = problem_.cells;
    const Real* table = problem_.table_cotangent;
    const auto cell = [&](const Band& band, Index row) {
      return problem_.sides[band.side].cells[band.first + std::min(row, band.count - 1)];
    };
    for (int column = 0; column < kPanel; ++column) {
      const Index theirs = cell(tile.columns, chunk.column + column);
      for (Index row = 0; row < chunk.height; ++row) {
        const Index ours = cell(tile.rows, chunk.top + row);
        const Real mirrored = tile.symmetric ? table[theirs * cells + ours] : 0;
        out[row * kPanel + column] = table[ours * cells + theirs] + mirrored;
      }
    }
  }

  // From each value's coefficient to the parameters' gradients, and to the slopes for the rows'.
  void differentiate(const Tile& tile, const Chunk& chunk) {
    Real* coefficients = scratch(kCoefficients);
    mask(problem_, packed_, tile, chunk, coefficients);
    for (std::size_t i = 0; i < strips_.size(); ++i) {
      const Real* slopes = scratch(kFixedChunks + i);
      Real* out = entries(i, chunk.column, chunk.top);
      update(out, chunk.height, [&](Index row, int v, Vec) {
        const Index at = row * kPanel + v * kLanes;
        return load(coefficients + at) * load(slopes + at);
      });
      // It would cancel only up to rounding, and under a narrow kernel all else is far smaller.
      if (packed_.groups[i].form == Form::kFromNorms) clear_diagonal(chunk, out);
    }
    for (std::size_t i = 0; i < packed_.terms.size() && wanted_ == Wanted::kParameterSlopes; ++i) {
      const ParameterSlopes& slopes = parameter_slopes_.get()[i];
      const Profile kind = packed_.terms[i].profile;
      double* sums = &sums_[totals_.slots.parameters + i * kParameters];
      sums[kWeight] += inner_product(coefficients, slopes.by_weight, chunk.size());
      sums[kScale] += inner_product(coefficients, slopes.by_log_q, chunk.size());
      if (kind == Profile::kRational || kind == Profile::kPolynomial) {
        sums[kShape] += inner_product(coefficients, slopes.by_shape, chunk.size());
      }
    }
  }

  // Adds what the tile found to the totals, each part in its turn.
  void hand_in(const Tile& tile) {
    const double scale = factor(tile);
    if (table_) {
      schedule_.table_turnstile(tile).pass(tile.table_ticket,
                                           [&] { table_->hand_in(tile, totals_.of_table(tile)); });
    }
    if (schedule_.has_row_results(tile.rows.side)) {
      schedule_.turnstile(tile.rows).pass(tile.rows.ticket, [&] {
        for (Index member = 0; member < problem_.members; ++member) {
          double* sums = totals_.of_rows(tile.rows, member);
          for (Index row = 0; sums && row < tile.rows.count; ++row) {
            sums[row] += scale * sum_of(load(by_row(member) + row * kLanes));
          }
        }
        for (const Gradients& gradients : gradients_) gradients.add_rows(tile);
      });
    }
    const Real* weights = &packed_.margins[tile.columns.side].weights[tile.columns.first];
    double sum = 0;
    for (Index i = 0; i < tile.columns.count; ++i) sum += double{weights[i]} * by_column(0)[i];
    sums_[tile.block] = orders(tile) * sum;
    schedule_.turnstile(tile.columns).pass(tile.columns.ticket, [&] {
      for (Index member = 0; member < problem_.members; ++member) {
        double* sums = totals_.of_rows(tile.columns, member);
        const Real* found = by_column(member);
        for (Index i = 0; sums && i < tile.columns.count; ++i) sums[i] += scale * found[i];
      }
      double* of_band = totals_.of_band(tile.columns);
      for (std::size_t i = 0; i < sums_.size(); ++i) of_band[i] += sums_[i];
      for (const Gradients& gradients : gradients_) gradients.add_columns(tile);
    });
  }
};

// Writes all results, which are NaN if a row is not finite or a parameter is out of range.
inline void solve(const Problem& problem, const Pool& pool) {
  const Packed packed(problem, pool);
  fill_results(problem, packed.sound ? 0 : Limits::quiet_NaN());
  if (!packed.sound) return;
  Schedule schedule(problem);
  Totals totals(problem, schedule);
  pool.run(schedule.threads(), [&] {
    Worker worker(problem, packed, schedule, totals);
    while (const std::optional<Tile> tile = schedule.next()) worker.visit(*tile);
  });
  totals.write(packed);
}

}  // namespace jmmd
