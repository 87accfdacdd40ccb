#include "runtime/cuda/kernel/schedule.h"

#include <algorithm>
#include <limits>
#include <utility>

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
// With fewer vectors than this, a GPU has a thread for each, and latency is all that counts.
constexpr int64_t kManyVectors = 1 << 17;
// A kernel of fewer elements gains less from a special schedule than compiling that costs.
constexpr int64_t kManyElements = 1 << 16;

int64_t widest_lanes(const std::vector<MemoryAccess>& accesses, size_t inner) {
  int64_t lanes = 1;
  for (const auto& [position, item_bytes, varies] : accesses) {
    if (position->steps[inner] == 1) lanes = std::max(lanes, kVectorBytes / item_bytes);
  }
  return std::min(lanes, kMaxLanes);
}

// Sets `lanes` and `ragged`. Each choice is another kernel to compile, so there are few.
void choose_lanes(const Domain& domain, const std::vector<MemoryAccess>& accesses,
                  const MemoryAccess& leader, size_t inner, Schedule& schedule) {
  constexpr int64_t kShortestRaggedRow = 256;
  const Dim& length = domain.axes[inner].size;
  const int64_t widest = widest_lanes(accesses, inner);
  const bool by_rows = schedule.family == Schedule::Family::Rows;
  const auto is_large = [&] { return reaches(domain.total(), kManyElements); };
  const bool is_contiguous = leader.position->steps[inner] == 1;
  if (by_rows && is_contiguous && leader.item_bytes == 1 && is_large() &&
      always_divides(kVectorBytes, length)) {
    schedule.lanes = kVectorBytes;
  } else if (always_divides(widest, length)) {
    schedule.lanes = widest;
  } else if (always_divides(std::min<int64_t>(widest, 4), length)) {
    schedule.lanes = std::min<int64_t>(widest, 4);
  } else if ((by_rows ? schedule.reduced.size() == 1 : schedule.reduced.empty()) && is_contiguous &&
             leader.position->terms.empty() && is_large() && guess(length) >= kShortestRaggedRow) {
    schedule.lanes = widest;
    schedule.ragged = leader.position;
  }
}

// The axis along which a whole operand is contiguous, if that is not the inner one.
std::optional<size_t> find_tiled_axis(const Domain& domain,
                                      const std::vector<MemoryAccess>& accesses, size_t inner) {
  const auto is_long = [&](size_t axis) {
    return guess(domain.axes[axis].size) >= kTileHeight / 2;
  };
  for (const MemoryAccess& access : accesses) {
    const graph::Shape& steps = access.position->steps;
    if (steps[inner] == 0 || steps[inner] == 1 || !is_long(inner)) continue;
    for (size_t axis = 0; axis < steps.size(); ++axis) {
      if (steps[axis] == 1 && is_long(axis) && reaches(domain.total(), kManyElements)) return axis;
    }
  }
  return std::nullopt;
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
  const bool is_wide =
      family == Schedule::Family::Rows && reaches(domain.columns(), 32 * kWideBlockThreads);
  return is_wide ? kWideBlockThreads : kBlockThreads;
}

// The threads that share a row, if each is to have about `turns` vectors. It is a whole warp as
// soon as there is work for one.
Dim team_for(const Dim& vectors, const Dim& turns, int64_t threads) {
  return min(min(power_of_two(vectors), threads),
             max(power_of_two(divide_up(vectors, turns)), kWarpThreads));
}

Grid rows_grid(const Domain& domain, const Schedule& schedule) {
  const int64_t threads = schedule.threads;
  // One block shape for all full reductions lets those of many tensors share a launch.
  if ((domain.rows() == 1 && !schedule.is_resident) || threads == kWideBlockThreads) {
    return {domain.rows(), threads, 1};
  }
  const Dim turns = schedule.is_resident
                        ? schedule.unrolled
                        : min(power_of_two(domain.total() / (schedule.lanes * kManyVectors)), 4);
  const Dim team = team_for(domain.columns() / schedule.lanes, turns, threads);
  return {divide_up(domain.rows(), threads / team), team, threads / team};
}

// The turns in which a row of several passes fits into registers, or nothing.
std::optional<int64_t> count_resident_turns(const Body& body, const Schedule& schedule) {
  constexpr int64_t kUsualRegisters = 32;
  constexpr int64_t kMostRegisters = 128;
  constexpr int64_t kMostTurns = 4;
  const auto is_later = [](const Statement& statement) {
    return statement.kind == Statement::Kind::Reduce && statement.pass > 1;
  };
  const size_t inner = schedule.reduced.back();
  const auto is_stored_later = [&](const Store& store) {
    return body.statements[store.statement].pass > 0 && store.position.steps[inner] != 0;
  };
  if (schedule.lanes == 1 || schedule.ragged != nullptr ||
      !(std::ranges::any_of(body.statements, is_later) ||
        std::ranges::any_of(body.stores, is_stored_later)) ||
      guess(body.domain.columns()) < kWarpThreads * schedule.lanes) {
    return std::nullopt;
  }
  const auto columns = steady(body.domain.columns());
  if (!columns) return std::nullopt;
  int64_t registers = 0;  // for one turn
  for (const Statement& load : body.statements) {
    if (load.kind != Statement::Kind::Load || (load.varies >> inner & 1) == 0) continue;
    registers += schedule.lanes * graph::info(load.dtype).bytes / 4;
  }
  const int64_t vectors = *columns / schedule.lanes;
  const bool is_large = reaches(body.domain.rows() * vectors, kManyVectors);
  const int64_t wanted =
      is_large
          ? std::clamp<int64_t>(kUsualRegisters / std::max<int64_t>(registers, 1), 1, kMostTurns)
          : 1;
  const int64_t team = team_for(vectors, wanted, kBlockThreads).number();
  const int64_t turns = (vectors + team - 1) / team;
  if (turns > kMostTurns || turns * registers > kMostRegisters) return std::nullopt;
  return turns;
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
  if (schedule.family == Schedule::Family::Rows) return rows_grid(domain, schedule);
  if (schedule.family == Schedule::Family::Columns) return columns_grid(domain, lanes, threads);
  if (schedule.kept.empty()) return {1, threads, 1};
  const Dim& length = domain.axes[schedule.kept.back()].size;
  if (schedule.tiled_axis) {
    const Dim& height = domain.axes[*schedule.tiled_axis].size;
    const Dim tiles = divide_up(length, kTileVectors * lanes) * divide_up(height, kTileHeight);
    return {domain.total() / (length * height) * tiles, threads, 1};
  }
  const Dim vectors = schedule.ragged != nullptr
                          ? domain.total() / length * most_vectors(length, lanes)
                          : domain.total() / lanes;
  return {divide_up(vectors, threads), threads, 1};
}

// Room for each thread's accumulators: numbers of up to 64 bits, and perhaps their indices. In a
// row reduction, that is also room for kMostCombined of each warp's.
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

bool is_vector(const Body& body, const Position& position, const Schedule& schedule, size_t inner) {
  if (position.steps.empty() || position.steps[inner] != 1) return false;
  const int64_t lanes = schedule.lanes;
  const Position aligned{.steps = graph::Shape(position.steps.size())};
  const Position& reference = schedule.ragged != nullptr ? *schedule.ragged : aligned;
  const auto are_in_phase = [&](const Dim& own, const Dim& other) {
    return (always_divides(lanes, own) && always_divides(lanes, other)) ||
           (schedule.ragged != nullptr && always_equal(own, other));
  };
  const auto is_aligned = [&](const Position::Term& term) {
    return (body.statements[term.statement].varies >> inner & 1) == 0 &&
           always_divides(lanes, term.step);
  };
  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    if (axis != inner && !are_in_phase(position.steps[axis], reference.steps[axis])) return false;
  }
  return std::ranges::all_of(position.terms, is_aligned) &&
         are_in_phase(position.offset, reference.offset);
}

std::set<const Position*> find_vectors(const Body& body, const Schedule& schedule, size_t inner) {
  std::set<const Position*> vectors;
  const auto consider = [&](const Position& position) {
    if (is_vector(body, position, schedule, inner)) vectors.insert(&position);
  };
  for (const Statement& statement : body.statements) {
    if (statement.kind != Statement::Kind::Index) consider(statement.position);
  }
  for (const Store& store : body.stores) {
    if (!store.condition || (body.statements[*store.condition].varies >> inner & 1) == 0) {
      consider(store.position);
    }
  }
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
  if (!order.empty()) choose_lanes(body.domain, accesses, leader, order.back(), schedule);
  if (!order.empty() && !body.domain.reduces()) {
    schedule.tiled_axis = find_tiled_axis(body.domain, accesses, order.back());
    if (schedule.tiled_axis && std::exchange(schedule.ragged, nullptr) != nullptr)
      schedule.lanes = 1;
  }
  if (schedule.lanes > 1) schedule.vectors = find_vectors(body, schedule, order.back());
  schedule.wide_indices = needs_wide_indices(body);
  schedule.threads = count_threads(body.domain, schedule.family);
  if (schedule.family == Schedule::Family::Rows) {
    const auto turns = count_resident_turns(body, schedule);
    schedule.is_resident = turns.has_value();
    schedule.unrolled = turns.value_or(1);
  }
  schedule.grid = grid_for(body.domain, schedule);
  schedule.grid.shared_bytes = shared_bytes(body, schedule);
  if (!schedule.is_resident) schedule.unrolled = choose_unrolling(body, schedule);
  return schedule;
}

}  // namespace torch_ort::runtime::cuda
