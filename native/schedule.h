// The tiles of a problem, their fixed order, and the sums that they add to.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "problem.h"
#include "threads.h"

namespace jmmd {

// Everything here follows from the shapes alone, and never from the number of threads.
constexpr Index kTallestBand = 192, kLowestBand = 64;
constexpr Index kEnoughTiles = 8;          // for a few threads to share evenly
constexpr Index kWorkPerThread = 1 << 19;  // in pairs times features; less is not worth waking one
constexpr Index kProfileWork = 16;         // the features that cost as much as one profile
constexpr Index kTableCopies = 8, kTableEntries = 1 << 23;

// Consecutive rows of one side.
struct Band {
  int side;
  Index first, count;
  Index number;  // among the bands of all sides
  Index ticket = 0;

  Index padded() const { return rounded_up(count, kPanel); }
};

// The pairs of a row of one band and a column of another. Of a block within one side, only the
// tiles on and above the diagonal are visited, and of a tile on the diagonal only such squares.
struct Tile {
  int block;
  Band rows, columns;
  bool symmetric, diagonal;
  Index table_copy = 0, table_ticket = 0;

  // How many rows meet the panel of columns that starts here.
  Index height_at(Index column) const { return diagonal ? column + kPanel : rows.padded(); }
};

class Schedule {
 public:
  explicit Schedule(const Problem& problem) : problem_(problem) {
    for (const GroupLayout& group : problem.groups) {
      cost_ += problem.features[group.source] + kProfileWork * (group.end_term - group.first_term);
    }
    for (const Side& side : problem.sides) cost_ *= side.moves() ? 2 : 1;
    for (Index limit = kTallestBand;; limit = std::max(kLowestBand, limit * 2 / 3)) {
      cut(limit);
      if (limit == kLowestBand || tiles_ >= std::min(kEnoughTiles, threads())) break;
    }
    list_stages();
    bands_ = std::vector<Turnstile>(first_band_.back());
    if (problem.table) {
      const Index entries = problem.members * problem.cells * problem.cells;
      const Index worthwhile = std::min(kTableEntries, work_ / kProfileWork) / entries;
      tables_ = std::vector<Turnstile>(std::clamp<Index>(worthwhile, 1, kTableCopies));
    }
  }

  Index threads() const { return std::clamp<Index>(work_ / kWorkPerThread, 1, tiles_); }
  Index tallest() const { return *std::max_element(heights_.begin(), heights_.end()); }
  Index bands() const { return bands_.size(); }
  Index table_copies() const { return tables_.size(); }
  Turnstile& turnstile(const Band& band) { return bands_[band.number]; }
  Turnstile& table_turnstile(const Tile& tile) { return tables_[tile.table_copy]; }

  // Tiles come by diagonals, so that those which run at one time seldom share a band.
  std::optional<Tile> next() {
    const std::lock_guard<std::mutex> guard(lock_);
    if (stage_ == stages_.size()) return std::nullopt;
    Stage& stage = stages_[stage_];
    const auto [first, second] = oriented(problem_.blocks[stage.block]);
    const bool symmetric = first == second;
    const Index down = bands_of(first), across = bands_of(second), shift = stage.shift;
    Tile tile = {stage.block, band(first, place_), band(second, (place_ + shift) % across),
                 symmetric, symmetric && shift == 0};
    if (has_row_results(first)) tile.rows.ticket = turnstile(tile.rows).draw();
    tile.columns.ticket = turnstile(tile.columns).draw();
    if (problem_.table) {
      tile.table_copy = handed_out_++ % table_copies();
      tile.table_ticket = table_turnstile(tile).draw();
    }
    if (++place_ == (symmetric ? down - shift : down)) {
      place_ = 0;
      if (++stage.shift == stage.end) ++stage_;
    }
    return tile;
  }

  bool has_row_results(int number) const {
    const Side& side = problem_.sides[number];
    return side.sums || side.weights_gradient || side.moves();
  }

 private:
  // The diagonals of a block's tiles that are still to come.
  struct Stage {
    int block;
    Index shift, end;
  };

  const Problem& problem_;
  std::vector<Index> heights_, first_band_;  // of each side
  Index cost_ = 0, work_ = 0, tiles_ = 0;
  std::vector<Turnstile> bands_, tables_;
  std::mutex lock_;
  std::vector<Stage> stages_;
  std::size_t stage_ = 0;
  Index place_ = 0, handed_out_ = 0;

  // The half tiles on the diagonals come last, so that the threads finish together.
  void list_stages() {
    const int blocks = problem_.blocks.size();
    std::vector<Stage> within, diagonals;
    for (int i = 0; i < blocks; ++i) {
      const auto [first, second] = oriented(problem_.blocks[i]);
      if (first != second) stages_.push_back({i, 0, bands_of(second)});
      if (first == second && bands_of(first) > 1) within.push_back({i, 1, bands_of(first)});
      if (first == second) diagonals.push_back({i, 0, 1});
    }
    stages_.insert(stages_.end(), within.begin(), within.end());
    stages_.insert(stages_.end(), diagonals.begin(), diagonals.end());
  }

  // Results for the columns are the cheaper ones.
  Block oriented(Block block) const {
    const bool swap = has_row_results(block.first) && !has_row_results(block.second);
    return swap && !problem_.cells ? Block{block.second, block.first} : block;
  }

  Index bands_of(int side) const { return first_band_[side + 1] - first_band_[side]; }

  Band band(int side, Index place) const {
    const Index first = place * heights_[side];
    const Index count = std::min(heights_[side], problem_.sides[side].count - first);
    return {side, first, count, first_band_[side] + place};
  }

  // Cuts each side into equal bands of at most `limit` rows.
  void cut(Index limit) {
    heights_.clear();
    first_band_.assign(1, 0);
    for (const Side& side : problem_.sides) {
      heights_.push_back(rounded_up(divided_up(side.count, divided_up(side.count, limit)), kPanel));
      first_band_.push_back(first_band_.back() + divided_up(side.count, heights_.back()));
    }
    tiles_ = work_ = 0;
    for (const auto [first, second] : problem_.blocks) {
      const Index pairs = problem_.sides[first].count * problem_.sides[second].count;
      const Index down = bands_of(first);
      tiles_ += first == second ? down * (down + 1) / 2 : down * bands_of(second);
      work_ += (first == second ? pairs / 2 : pairs) * cost_;
    }
  }
};

}  // namespace jmmd
