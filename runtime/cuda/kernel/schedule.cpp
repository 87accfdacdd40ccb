#include "runtime/cuda/kernel/schedule.h"

#include <algorithm>
#include <limits>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/accesses.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace plan;
using graph::Dim;

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kWideBlockThreads = 1024;
constexpr int64_t kEnoughBlocks = 512;
constexpr int64_t kWarpThreads = 32;
constexpr int64_t kVectorBytes = 16;
constexpr int64_t kMaxLanes = 8;

int64_t choose_lanes(const Body& body, const std::vector<MemoryAccess>& accesses, size_t inner) {
  int64_t lanes = 1;
  for (const auto& [position, item_bytes, varies] : accesses) {
    if (position->steps[inner] == 1) lanes = std::max(lanes, kVectorBytes / item_bytes);
  }
  // Each choice is another kernel to compile, so there are few.
  for (const int64_t candidate : {std::min(lanes, kMaxLanes), std::min<int64_t>(lanes, 4)}) {
    if (always_divides(candidate, body.domain.axes[inner].size)) return candidate;
  }
  return 1;
}

bool needs_wide_indices(const Body& body) {
  Dim furthest = body.domain.total();
  const auto reach = [&](const Position& position) {
    Dim last = position.offset;
    for (size_t axis = 0; axis < position.steps.size(); ++axis) {
      last += position.steps[axis] * (body.domain.axes[axis].size - 1);
    }
    for (const Position::Term& term : position.terms) last += term.step * (term.length - 1);
    furthest = max(furthest, last);
  };
  for (const Statement& statement : body.statements) reach(statement.position);
  for (const Store& store : body.stores) reach(store.position);
  return !always_at_most(furthest, std::numeric_limits<int32_t>::max());
}

// With fewer long rows under way at once, a later pass finds them in the cache.
int64_t count_threads(const Domain& domain, Schedule::Family family) {
  const bool is_wide = family == Schedule::Family::Rows && domain.rows() != 1 &&
                       reaches(domain.columns(), 32 * kWideBlockThreads);
  return is_wide ? kWideBlockThreads : kBlockThreads;
}

Grid rows_grid(const Domain& domain, int64_t lanes, int64_t threads) {
  // One block shape for all full reductions lets those of many tensors share a launch.
  if (domain.rows() == 1 || threads == kWideBlockThreads) return {domain.rows(), threads, 1};
  // About four vectors for each thread, but a whole warp as soon as there is work for one.
  const Dim vectors = domain.columns() / lanes;
  const Dim team =
      min(min(power_of_two(vectors), threads), max(power_of_two(vectors / 4), kWarpThreads));
  return {divide_up(domain.rows(), threads / team), team, threads / team};
}

// A block is as narrow as it takes to have enough of them, while it reads whole sectors and each
// thread has a few columns.
Grid columns_grid(const Domain& domain, int64_t lanes, int64_t threads) {
  const Dim vectors = domain.rows() / lanes;
  const Dim narrowest = min(power_of_two(vectors), lanes == 1 ? 16 : 4);
  const Dim width = min(threads, max(max(narrowest, power_of_two(vectors / kEnoughBlocks)),
                                     threads / power_of_two(domain.columns() / 4)));
  return {divide_up(vectors, width), width, threads / width};
}

Grid grid_for(const Domain& domain, const Schedule& schedule) {
  const int64_t lanes = schedule.lanes;
  const int64_t threads = schedule.threads;
  if (schedule.family == Schedule::Family::Rows) return rows_grid(domain, lanes, threads);
  if (schedule.family == Schedule::Family::Columns) return columns_grid(domain, lanes, threads);
  return {divide_up(domain.total() / lanes, threads), threads, 1};
}

// Room for each thread's accumulators: numbers of up to 64 bits, and perhaps their indices.
int64_t shared_bytes(const Body& body, const Schedule& schedule) {
  if (schedule.family == Schedule::Family::Pointwise) return 0;
  const bool has_index = std::ranges::any_of(body.statements, [](const Statement& statement) {
    return statement.op == graph::Op::ArgMax || statement.op == graph::Op::ArgMin;
  });
  const int64_t each = schedule.family == Schedule::Family::Columns ? schedule.lanes : 1;
  return schedule.threads * each * (has_index ? 16 : 8);
}

// Unrolling costs time to compile, so it is kept for long loops with little work in each turn.
int64_t choose_unrolling(const Body& body, const Schedule& schedule) {
  constexpr int64_t kFewestElements = int64_t{1} << 20;
  constexpr int64_t kMostStatements = 1024;
  if (schedule.family == Schedule::Family::Pointwise) return 1;
  const Grid& grid = schedule.grid;
  const bool by_rows = schedule.family == Schedule::Family::Rows;
  const Dim turns =
      body.domain.columns() / (by_rows ? grid.threads_x * schedule.lanes : grid.threads_y);
  const int64_t unrolled = schedule.lanes == 1 ? 8 : 4;
  const bool pays = std::ssize(body.statements) * schedule.lanes * unrolled <= kMostStatements &&
                    reaches(body.domain.total(), kFewestElements) && reaches(turns, unrolled);
  return pays ? unrolled : 1;
}

bool is_vector(const Body& body, const Position& position, size_t inner, int64_t lanes) {
  if (position.steps.empty() || position.steps[inner] != 1) return false;
  const auto is_aligned = [&](const Position::Term& term) {
    return (body.statements[term.statement].varies >> inner & 1) == 0 &&
           always_divides(lanes, term.step);
  };
  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    if (axis != inner && !always_divides(lanes, position.steps[axis])) return false;
  }
  return std::ranges::all_of(position.terms, is_aligned) && always_divides(lanes, position.offset);
}

std::set<const Position*> find_vectors(const Body& body, size_t inner, int64_t lanes) {
  std::set<const Position*> vectors;
  const auto consider = [&](const Position& position) {
    if (is_vector(body, position, inner, lanes)) vectors.insert(&position);
  };
  for (const Statement& statement : body.statements) {
    if (statement.kind != Statement::Kind::Index) consider(statement.position);
  }
  for (const Store& store : body.stores) consider(store.position);
  return vectors;
}

}  // namespace

std::optional<size_t> Schedule::inner_axis() const {
  const auto& axes = family == Family::Rows ? reduced : kept;
  return axes.empty() ? std::nullopt : std::optional(axes.back());
}

Schedule make_schedule(const Body& body) {
  Schedule schedule;
  const std::vector<MemoryAccess> accesses = accesses_of(body);
  const MemoryAccess& leader = leading_access(body.domain, accesses);
  const std::vector<size_t> order = axis_order(leader);
  for (const size_t axis : order) {
    (body.domain.axes[axis].reduced ? schedule.reduced : schedule.kept).push_back(axis);
  }
  if (body.domain.reduces()) {
    const bool by_rows = body.domain.axes[order.back()].reduced;
    schedule.family = by_rows ? Schedule::Family::Rows : Schedule::Family::Columns;
    // Rows that read the same memory, as those of a thin product do, become neighbours.
    if (by_rows) {
      std::ranges::stable_partition(schedule.kept,
                                    [&](size_t axis) { return leader.moves_along(axis); });
    }
  }
  if (!order.empty()) schedule.lanes = choose_lanes(body, accesses, order.back());
  if (schedule.lanes > 1) schedule.vectors = find_vectors(body, order.back(), schedule.lanes);
  schedule.wide_indices = needs_wide_indices(body);
  schedule.threads = count_threads(body.domain, schedule.family);
  schedule.grid = grid_for(body.domain, schedule);
  schedule.grid.shared_bytes = shared_bytes(body, schedule);
  schedule.unrolled = choose_unrolling(body, schedule);
  return schedule;
}

}  // namespace torch_ort::runtime::cuda
