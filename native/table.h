// Adding up a tile of kernel values by the cells that its rows and columns are in.
#pragma once

#include <algorithm>
#include <vector>

#include "schedule.h"

namespace jmmd {

// A band's rows in order of their cells, under one labelling.
class Runs {
 public:
  std::vector<Index> order;
  std::vector<std::int32_t> cells;  // of each run
  std::vector<Index> ends;          // of each run in `order`

  Runs(Index most_rows, Index table_cells) : order(most_rows), run_of_(table_cells, -1) {
    cells.reserve(most_rows);
    ends.reserve(most_rows);
  }

  // A counting sort, whose time does not depend on the cells that the band lacks.
  void sort(const Problem& problem, const Band& band, Index labelling) {
    const Index stride = problem.labellings;
    const std::int32_t* labels = problem.sides[band.side].cells + band.first * stride + labelling;
    cells.clear();
    ends.clear();
    for (Index row = 0; row < band.count; ++row) {
      const std::int32_t cell = labels[row * stride];
      if (run_of_[cell] < 0) {
        run_of_[cell] = cells.size();
        cells.push_back(cell);
        ends.push_back(0);
      }
      ++ends[run_of_[cell]];
    }
    Index start = 0;
    for (Index& size : ends) start += std::exchange(size, start);
    for (Index row = 0; row < band.count; ++row) order[ends[run_of_[labels[row * stride]]]++] = row;
    for (const std::int32_t cell : cells) run_of_[cell] = -1;
  }

 private:
  std::vector<Index> run_of_;
};

class TableAdder {
 public:
  TableAdder(const Problem& problem, Index tallest)
      : problem_(problem),
        rows_(tallest, problem.cells),
        columns_(tallest, problem.cells),
        by_column_(tallest) {}

  // `strips` lie `stride` apart, and hold k times both weights for every row of the tile.
  void add(const Tile& tile, const Real* strips, Index stride, double* table) {
    const Index cells = problem_.cells, panels = tile.columns.padded() / kPanel;
    for (Index labelling = 0; labelling < problem_.labellings; ++labelling) {
      rows_.sort(problem_, tile.rows, labelling);
      columns_.sort(problem_, tile.columns, labelling);
      for (std::size_t run = 0; run < rows_.cells.size(); ++run) {
        const Index first = run ? rows_.ends[run - 1] : 0;
        add_rows<4>(strips, stride, 0, panels, first, rows_.ends[run]);
        add_columns(table + (labelling * cells + rows_.cells[run]) * cells);
      }
    }
  }

 private:
  const Problem& problem_;
  Runs rows_, columns_;
  Aligned<Real> by_column_;

  // Adds up one run of rows, in several strips at a time.
  template <int Strips>
  void add_rows(const Real* strips, Index stride, Index panel, Index panels, Index first,
                Index end) {
    for (; panel + Strips <= panels; panel += Strips) {
      Registers<Strips> block;
      for (Index i = first; i < end; ++i) {
        const Real* row = strips + panel * stride + rows_.order[i] * kPanel;
        block.each([&](int strip, int v) __attribute__((always_inline)) {
          block.sums[strip][v] += load(row + strip * stride + v * kLanes);
        });
      }
      block.each([&](int strip, int v) __attribute__((always_inline)) {
        store(by_column_.get() + (panel + strip) * kPanel + v * kLanes, block.sums[strip][v]);
      });
    }
    if constexpr (Strips > 1) add_rows<Strips / 2>(strips, stride, panel, panels, first, end);
  }

  void add_columns(double* table_row) const {
    const Real* by_column = by_column_.get();
    Index i = 0;
    for (std::size_t run = 0; run < columns_.cells.size(); ++run) {
      double sum = 0;
      for (; i < columns_.ends[run]; ++i) sum += by_column[columns_.order[i]];
      table_row[columns_.cells[run]] += sum;
    }
  }
};

}  // namespace jmmd
