// Adding up a tile of kernel values by the cells that its rows and columns are in.
#pragma once

#include <algorithm>
#include <vector>

#include "chunks.h"

namespace jmmd {

// Rows are added up as their values are made, in a slot for each cell that the tile's rows have.
// Columns are added up when the tile is handed in.
class TableAdder {
 public:
  TableAdder(const Problem& problem, Index tallest)
      : problem_(problem),
        tallest_(tallest),
        most_slots_(std::min(tallest, problem.cells)),
        slot_of_cell_(problem.cells, -1),
        slot_of_row_(tallest),
        run_ends_(tallest),
        sums_(problem.members * most_slots_ * tallest) {
    cells_.reserve(most_slots_);
  }

  void begin(const Tile& tile) {
    const std::int32_t* cells = cells_of(tile.rows);
    const Index height = tile.rows.padded();
    cells_.clear();
    for (Index row = 0; row < height; ++row) {
      const std::int32_t cell = cells[std::min(row, tile.rows.count - 1)];
      if (slot_of_cell_[cell] < 0) {
        slot_of_cell_[cell] = cells_.size();
        cells_.push_back(cell);
      }
      slot_of_row_[row] = slot_of_cell_[cell];
    }
    for (const std::int32_t cell : cells_) slot_of_cell_[cell] = -1;
    for (Index row = height; row-- > 0;) {
      const bool goes_on = row + 1 < height && slot_of_row_[row + 1] == slot_of_row_[row];
      run_ends_[row] = goes_on ? run_ends_[row + 1] : row + 1;
    }
    for (Index member = 0; member < problem_.members; ++member) {
      std::fill_n(slot(member, 0), cells_.size() * tallest_, 0);
    }
  }

  // Returns the chunk's weighted sum of squares.
  Real add(Index member, const Chunk& chunk, const Real* values, const Edges<Real> weights) {
    const Vec across[] = {chunk.share * weights.columns[0], chunk.share * weights.columns[1]};
    Registers<1> squares;
    for (Index row = 0; row < chunk.height;) {
      Real* out = slot(member, slot_of_row_[chunk.top + row]) + chunk.column;
      const Index end = std::min(run_ends_[chunk.top + row] - chunk.top, chunk.height);
      Registers<1> run;
      for (; row < end; ++row) {
        for (int v = 0; v < kAcross; ++v) {
          const Vec k = load(values + row * kPanel + v * kLanes), weighted = weights.rows[row] * k;
          run.sums[0][v] += weighted;
          squares.sums[0][v] += weighted * k;
        }
      }
      for (int v = 0; v < kAcross; ++v) add_to(out + v * kLanes, run.sums[0][v] * across[v]);
    }
    return sum_of(squares.sums[0][0] * across[0] + squares.sums[0][1] * across[1]);
  }

  void hand_in(const Tile& tile, double* tables) const {
    const std::int32_t* cells = cells_of(tile.columns);
    const Index size = problem_.cells;
    for (Index member = 0; member < problem_.members; ++member) {
      for (std::size_t i = 0; i < cells_.size(); ++i) {
        const Real* sums = slot(member, i);
        double* out = tables + (member * size + cells_[i]) * size;
        for (Index column = 0; column < tile.columns.count;) {
          const std::int32_t cell = cells[column];
          double sum = 0;
          while (column < tile.columns.count && cells[column] == cell) sum += sums[column++];
          out[cell] += sum;
        }
      }
    }
  }

 private:
  const Problem& problem_;
  const Index tallest_, most_slots_;
  std::vector<Index> slot_of_cell_, slot_of_row_;
  std::vector<Index> run_ends_;      // for each row, the next one that has another slot
  std::vector<std::int32_t> cells_;  // of each slot
  Aligned<Real> sums_;               // [member][slot][column]

  const std::int32_t* cells_of(const Band& band) const {
    return problem_.sides[band.side].cells + band.first;
  }

  Real* slot(Index member, Index number) const {
    return sums_.get() + (member * most_slots_ + number) * tallest_;
  }
};

}  // namespace jmmd
