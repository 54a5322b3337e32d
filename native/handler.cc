// The one FFI handler: it reads XLA's buffers as a Problem for each entry of a batch, and solves
// them.
//
// jmmd/_engine/ops/spec.py writes what this reads. Buffers are found by name, so that a
// call passes only those that it has. Their leading axes are vmap's, and may be 1 in an operand.
#include <stdexcept>
#include <string>
#include <string_view>

#include "tiles.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jmmd {
namespace {

using Numbers = ffi::Span<const std::int64_t>;

void require(bool holds, std::string_view what) {
  if (!holds) throw std::invalid_argument("jmmd's native sum got a bad " + std::string(what));
}

class Buffers {
 public:
  // `names` has a word and a space for each operand and then each result.
  Buffers(std::string_view names, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    all_.reserve(operands.size() + results.size());
    for (std::size_t i = 0; i < operands.size() + results.size(); ++i) {
      const std::size_t end = names.find(' ');
      require(end != names.npos, "list of names");
      all_.emplace_back(names.substr(0, end),
                        i < operands.size() ? *operands.get<ffi::AnyBuffer>(i)
                                            : **results.get<ffi::AnyBuffer>(i - operands.size()));
      names.remove_prefix(end + 1);
    }
    const ffi::AnyBuffer* parameters = find("parameters");
    require(parameters && parameters->dimensions().size() >= 2 && results.size(), "call");
    const std::size_t rank = parameters->dimensions().size() - 2;
    const Numbers shape = all_.back().second.dimensions();
    require(shape.size() >= rank, "result");
    batch_.assign(shape.begin(), shape.begin() + rank);
  }

  Index batch_size() const {
    Index size = 1;
    for (const Index length : batch_) size *= length;
    return size;
  }

  // The length of an axis after the batch's, or 0 if there is no such buffer.
  Index length(std::string_view name, std::size_t axis) const {
    const ffi::AnyBuffer* buffer = find(name);
    if (!buffer) return 0;
    require(batch_.size() + axis < buffer->dimensions().size(), name);
    return buffer->dimensions()[batch_.size() + axis];
  }

  // One entry of the batch, which must have `size` values, or null if there is no such buffer.
  template <class T = Real>
  T* get(std::string_view name, Index entry, Index size) const {
    const ffi::AnyBuffer* buffer = find(name);
    if (!buffer) return nullptr;
    const auto type = std::is_integral_v<T> ? ffi::S32 : kFloat32 ? ffi::F32 : ffi::F64;
    require(buffer->element_type() == type && buffer->dimensions().size() >= batch_.size(), name);
    Index offset = 0, stride = size;
    for (std::size_t axis = batch_.size(); axis-- > 0; entry /= batch_[axis]) {
      const Index length = buffer->dimensions()[axis];
      require(length == 1 || length == batch_[axis], name);
      offset += entry % length * stride;
      stride *= length;
    }
    require(stride == static_cast<Index>(buffer->element_count()), name);
    return static_cast<T*>(buffer->untyped_data()) + offset;
  }

 private:
  std::vector<std::pair<std::string_view, ffi::AnyBuffer>> all_;
  std::vector<Index> batch_;

  const ffi::AnyBuffer* find(std::string_view name) const {
    for (const auto& [own, buffer] : all_) {
      if (own == name) return &buffer;
    }
    return nullptr;
  }
};

// The static part of a call.
struct Layout {
  Numbers terms;   // profile, degree
  Numbers groups;  // source, number of terms
  Numbers blocks;  // first side, second side
  bool distinct, chooses_levels, checks_steps, members;
  std::int64_t second_source;  // the first of a product's second factor, or 0
  double max_squared_radius;
};

// A result's name is that of the operand which it is the gradient in, with a d before it; and a
// cotangent's is likewise that of its result.
Side side_of(const Buffers& buffers, Index entry, const std::string& name, const Problem& problem) {
  Side side;
  const Index rows = side.rows = buffers.length(name + ".points.0", 0);
  const std::int32_t* count = buffers.get<std::int32_t>(name + ".filled", entry, 1);
  side.count = count ? *count : rows;
  require(0 < side.count && side.count <= rows, "count of rows");
  for (std::size_t i = 0; i < problem.features.size(); ++i) {
    const std::string points = name + ".points." + std::to_string(i);
    side.points.push_back(buffers.get(points, entry, rows * problem.features[i]));
    side.points_gradient.push_back(buffers.get("d" + points, entry, rows * problem.features[i]));
    require(side.points.back(), points);
  }
  side.weights = buffers.get(name + ".weights", entry, rows);
  side.weights_gradient = buffers.get("d" + name + ".weights", entry, rows);
  side.sums = buffers.get(name + ".sums", entry, problem.members * rows);
  side.sums_cotangent = buffers.get("d" + name + ".sums", entry, rows);
  side.offsets = buffers.get(name + ".offsets", entry, rows);
  side.units = buffers.get<std::int32_t>(name + ".units", entry, rows);
  side.strata = buffers.get<std::int32_t>(name + ".strata", entry, rows);
  side.cells = buffers.get<std::int32_t>(name + ".cells", entry, rows);
  require(!side.cells == !problem.cells, "table");
  require(std::all_of(side.cells, side.cells + (side.cells ? side.count : 0),
                      [&](std::int32_t cell) { return 0 <= cell && cell < problem.cells; }),
          "cell");
  return side;
}

Problem problem_of(const Buffers& buffers, Index entry, const Layout& layout) {
  Problem problem;
  while (const Index features =
             buffers.length("a.points." + std::to_string(problem.features.size()), 1)) {
    problem.features.push_back(features);
  }
  for (std::size_t i = 0; i + 1 < layout.terms.size(); i += 2) {
    require(0 <= layout.terms[i] && layout.terms[i] <= Index(Profile::kConstant), "profile");
    problem.terms.push_back({Profile(layout.terms[i]), int(layout.terms[i + 1])});
  }
  int terms = 0;
  for (std::size_t i = 0; i + 1 < layout.groups.size(); i += 2) {
    GroupLayout group = {int(layout.groups[i]), terms, terms + int(layout.groups[i + 1])};
    require(std::size_t(group.source) < problem.features.size() && group.end_term > terms, "group");
    const std::string scales = "scales." + std::to_string(i / 2);
    group.scales = buffers.get(scales, entry, problem.features[group.source]);
    group.scales_gradient = buffers.get("d" + scales, entry, problem.features[group.source]);
    problem.groups.push_back(group);
    if (group.source == layout.second_source && !problem.second_factor) {
      problem.second_factor = terms * (group.source > 0);
    }
    terms = group.end_term;
  }
  require(terms && terms == int(problem.terms.size()), "number of terms");
  problem.parameters = buffers.get("parameters", entry, terms * kParameters);
  problem.parameters_gradient = buffers.get("dparameters", entry, terms * kParameters);
  problem.chooses_levels = layout.chooses_levels;
  problem.checks_steps = layout.checks_steps;
  problem.max_squared_radius = layout.max_squared_radius;
  problem.distinct = layout.distinct;

  problem.members = layout.members ? terms : 1;
  problem.cells = std::max(buffers.length("table", 1), buffers.length("dtable", 1));
  const Index entries = problem.members * problem.cells * problem.cells;
  problem.table = buffers.get("table", entry, entries);
  problem.table_cotangent = buffers.get("dtable", entry, entries);
  problem.square = buffers.get("square", entry, problem.members);
  problem.square_cotangent = buffers.get("dsquare", entry, 1);

  problem.sides.push_back(side_of(buffers, entry, "a", problem));
  if (buffers.length("b.points.0", 0))
    problem.sides.push_back(side_of(buffers, entry, "b", problem));
  const Side &a = problem.sides.front(), &b = problem.sides.back();
  require(!a.units == !b.units && !a.strata == !b.strata && !a.offsets == !b.offsets &&
              !a.sums_cotangent == !b.sums_cotangent,
          "pair of sides");
  for (std::size_t i = 0; i + 1 < layout.blocks.size(); i += 2) {
    const std::size_t first = layout.blocks[i], second = layout.blocks[i + 1];
    require(std::max(first, second) < problem.sides.size(), "block");
    problem.blocks.push_back({int(first), int(second)});
  }
  problem.factors = buffers.get("factors", entry, problem.blocks.size());
  problem.factors_gradient = buffers.get("dfactors", entry, problem.blocks.size());
  problem.total = buffers.get("total", entry, 1);
  require(!problem.blocks.empty() && !problem.total == !problem.factors, "list of blocks");
  require(!layout.members || !(problem.total || problem.pulls_back()), "result for members");
  require(!layout.second_source || (problem.second_factor && !layout.members), "product");
  return problem;
}

ffi::Error handle(ffi::ThreadPool threads, std::string_view names, Numbers terms, Numbers groups,
                  Numbers blocks, bool distinct, bool chooses_levels, bool checks_steps, bool members,
                  std::int64_t second_source, double max_squared_radius,
                  ffi::RemainingArgs operands, ffi::RemainingRets results) {
  try {
    const Buffers buffers(names, operands, results);
    const Layout layout = {terms,        groups, blocks,        distinct,          chooses_levels,
                           checks_steps, members,  second_source, max_squared_radius};
    const Pool pool = {threads.num_threads(),
                       [&](std::function<void()> task) { threads.Schedule(std::move(task)); }};
    // A large batch keeps all threads busy with an entry each.
    const Index size = buffers.batch_size();
    const bool by_entry = size >= 4 * pool.threads;
    pool.for_each(size, by_entry ? size : 1, [&](Index entry) {
      solve(problem_of(buffers, entry, layout), by_entry ? Pool() : pool);
    });
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jmmd's native sum ran out of memory"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace
}  // namespace jmmd

#pragma GCC visibility push(default)

// The number is also in jmmd/_native.py. It rises with each change to what a call means.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmmd_sum_5, jmmd::handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<std::string_view>("names")
                                  .Attr<jmmd::Numbers>("terms")
                                  .Attr<jmmd::Numbers>("groups")
                                  .Attr<jmmd::Numbers>("blocks")
                                  .Attr<bool>("distinct")
                                  .Attr<bool>("chooses_levels")
                                  .Attr<bool>("checks_steps")
                                  .Attr<bool>("members")
                                  .Attr<std::int64_t>("second_source")
                                  .Attr<double>("max_squared_radius")
                                  .RemainingArgs()
                                  .RemainingRets());

// The widest vectors that this processor has. It is asked of the baseline build.
extern "C" int jmmd_vector_bytes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return 64;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
  return 16;
}

#pragma GCC visibility pop
