// The C++ sums with no JAX, for the sanitizers: `.ci/native` builds and runs this.
//
// Small odd shapes are compared with plain loops in double, and between numbers of threads. With
// the argument "memory", one large sum's peak memory is checked instead.
#include <sys/resource.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string_view>

#include "tiles.h"

namespace {

using namespace jmmd;
using Values = std::vector<Real>;

constexpr Index kCells = 5;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

// Starts a thread for each task.
struct Threads {
  std::vector<std::thread> started;

  Pool pool(Index count) {
    return {count, [this](std::function<void()> task) { started.emplace_back(std::move(task)); }};
  }
  ~Threads() {
    for (std::thread& thread : started) thread.join();
  }
};

enum class Operation { kTotal, kProduct, kRowSums, kTable };

// One sample, whose last row is padding.
struct Rows {
  Index count, features;
  Values points, weights, offsets;
  std::vector<std::int32_t> units, cells;

  Rows(Index count, Index features) : count(count), features(features) {
    std::mt19937 random(count);
    std::normal_distribution<Real> normal;
    points.resize((count + 1) * features);
    for (Real& cell : points) cell = normal(random);
    for (Index i = 0; i <= count; ++i) {
      weights.push_back((1 + i % 3) / Real(count));
      offsets.push_back(normal(random));
      units.push_back(i / 2);
      cells.push_back(i % kCells);
    }
  }

  double sigma() const { return std::sqrt(features); }

  double gaussian(Index i, Index j) const {
    double squared = 0;
    for (Index f = 0; f < features; ++f) {
      squared += std::pow(points[i * features + f] - points[j * features + f], 2);
    }
    return std::exp(-squared / (2 * sigma() * sigma()));
  }
};

// The operation's results, with the gradient in the rows after a total.
Values solved(const Rows& rows, Operation operation, const Pool& pool) {
  const Real parameters[] = {1, Real(rows.sigma()), 0, 0, 1, Real(rows.sigma()), 0, 0}, factor = 1;
  const int factors = operation == Operation::kProduct ? 2 : 1;
  Problem problem;
  Side side;
  side.rows = rows.count + 1;
  side.count = rows.count;
  side.weights = rows.weights.data();
  side.units = rows.units.data();
  for (int i = 0; i < factors; ++i) {
    problem.terms.push_back({Profile::kGaussian, 1});
    problem.groups.push_back({i, i, i + 1});
    problem.features.push_back(rows.features);
    side.points.push_back(rows.points.data());
    side.points_gradient.push_back(nullptr);
  }
  problem.parameters = parameters;
  problem.max_squared_radius = 512;
  problem.blocks = {{0, 0}};
  Values results;
  if (operation == Operation::kRowSums) {
    results.resize(side.rows);
    side.sums = results.data();
  } else if (operation == Operation::kTable) {
    results.resize(kCells * kCells);
    problem.cells = kCells;
    problem.table = results.data();
    side.cells = rows.cells.data();
  } else {
    results.resize(1 + rows.points.size());
    problem.factors = &factor;
    problem.total = results.data();
    side.points_gradient[0] = results.data() + 1;
    problem.second_factor = factors - 1;
    if (factors == 2) side.offsets = rows.offsets.data();
  }
  problem.sides = {side};
  solve(problem, pool);
  return results;
}

// The first of those results.
double expected(const Rows& rows, Operation operation) {
  double sum = 0;
  for (Index i = 0; i < (operation == Operation::kRowSums ? 1 : rows.count); ++i) {
    for (Index j = 0; j < rows.count; ++j) {
      if (rows.units[i] == rows.units[j]) continue;
      if (operation == Operation::kTable && (rows.cells[i] || rows.cells[j])) continue;
      double k = rows.gaussian(i, j);
      if (operation == Operation::kProduct) k *= k - rows.offsets[i] - rows.offsets[j];
      sum += (operation == Operation::kRowSums ? 1 : rows.weights[i]) * rows.weights[j] * k;
    }
  }
  return sum;
}

void check_sums() {
  for (const Rows& rows : {Rows(1, 1), Rows(9, 3), Rows(33, 17), Rows(67, 263), Rows(421, 7)}) {
    for (const Operation operation :
         {Operation::kTotal, Operation::kProduct, Operation::kRowSums, Operation::kTable}) {
      const Values alone = solved(rows, operation, Pool());
      require(std::abs(alone[0] - expected(rows, operation)) < 1e-5, "a sum's value");
      for (const Index count : {2, 7}) {
        Threads threads;
        require(solved(rows, operation, threads.pool(count)) == alone, "equal bits on any threads");
      }
    }
  }
}

// A task that was queued before the failure must not touch the work once `run` has returned.
void check_a_pool_that_throws() {
  std::function<void()> queued;
  const Pool pool = {3, [&](std::function<void()> task) {
                       if (queued) throw std::runtime_error("no more threads");
                       queued = std::move(task);
                     }};
  int runs = 0;
  try {
    pool.run(3, [&] { ++runs; });
    require(false, "the pool's error is passed on");
  } catch (const std::runtime_error&) {
    queued();
  }
  require(runs == 0, "no work after a failure");
}

void check_memory() {
  const auto peak_bytes = [] {
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return 1024.0 * usage.ru_maxrss;
  };
  const Rows rows(30000, 64);
  const double before = peak_bytes(), data = rows.points.size() * sizeof(Real);
  Threads threads;
  solved(rows, Operation::kTotal, threads.pool(2));
  std::printf("a gradient took %.2f copies of the rows\n", (peak_bytes() - before) / data);
  require(peak_bytes() - before < 2.5 * data, "the gradient and one packed copy are all it holds");
}

}  // namespace

int main(int count, char** arguments) {
  if (count > 1 && std::string_view(arguments[1]) == "memory") return check_memory(), 0;
  check_sums();
  check_a_pool_that_throws();
  std::puts("the native sums agree");
}
