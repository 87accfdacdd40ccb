#include "runtime/cuda/kernel/schedule.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace torch_ort::runtime::cuda {
namespace {

using namespace plan;

constexpr int64_t kBlockThreads = 256;
constexpr int64_t kWideBlockThreads = 1024;
constexpr int64_t kEnoughBlocks = 512;
constexpr int64_t kWarpThreads = 32;
constexpr int64_t kVectorBytes = 16;
constexpr int64_t kMaxLanes = 8;

struct MemoryAccess {
  const Position* position;
  int64_t item_bytes;
};

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t power_of_two(int64_t least) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(least)); }

// A pointwise kernel lists its stores first, and a reduction its loads.
std::vector<MemoryAccess> accesses_of(const Body& body) {
  std::vector<MemoryAccess> accesses;
  for (const Statement& statement : body.statements) {
    if (statement.kind != Statement::Kind::Load) continue;
    accesses.push_back({&statement.position, graph::info(statement.dtype).bytes});
  }
  const auto loads = std::ssize(accesses);
  for (const Store& store : body.stores) {
    accesses.push_back(
        {&store.position, graph::info(body.statements[store.statement].dtype).bytes});
  }
  if (!body.domain.reduces())
    std::rotate(accesses.begin(), accesses.begin() + loads, accesses.end());
  return accesses;
}

// The axes in the memory order of the first access that moves along the most of them.
std::vector<size_t> axis_order(const std::vector<MemoryAccess>& accesses) {
  const auto fixed_axes = [](const MemoryAccess& access) {
    return std::count(access.position->steps.begin(), access.position->steps.end(), 0);
  };
  const graph::Ints& steps =
      std::min_element(accesses.begin(), accesses.end(), [&](const auto& a, const auto& b) {
        return fixed_axes(a) < fixed_axes(b);
      })->position->steps;
  std::vector<size_t> order;
  for (size_t axis = 0; axis < steps.size(); ++axis) order.push_back(axis);
  const auto rank = [&](size_t axis) {
    return steps[axis] == 0 ? std::numeric_limits<int64_t>::max() : steps[axis];
  };
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return rank(a) > rank(b); });
  return order;
}

int64_t choose_lanes(const Body& body, const std::vector<MemoryAccess>& accesses, size_t inner) {
  int64_t lanes = 1;
  for (const auto& [position, item_bytes] : accesses) {
    if (position->steps[inner] == 1) lanes = std::max(lanes, kVectorBytes / item_bytes);
  }
  // Each choice is another kernel to compile, so there are few.
  for (const int64_t candidate : {std::min(lanes, kMaxLanes), std::min<int64_t>(lanes, 4)}) {
    if (body.domain.axes[inner].size % candidate == 0) return candidate;
  }
  return 1;
}

bool needs_wide_indices(const Body& body) {
  int64_t furthest = body.domain.total();
  const auto reach = [&](const Position& position) {
    int64_t last = position.offset;
    for (size_t axis = 0; axis < position.steps.size(); ++axis) {
      last += position.steps[axis] * (body.domain.axes[axis].size - 1);
    }
    for (const Position::Term& term : position.terms) last += term.step * (term.length - 1);
    furthest = std::max(furthest, last);
  };
  for (const Statement& statement : body.statements) reach(statement.position);
  for (const Store& store : body.stores) reach(store.position);
  return furthest > std::numeric_limits<int32_t>::max();
}

Geometry rows_geometry(const Domain& domain, int64_t lanes) {
  // One block shape for all full reductions lets those of many tensors share a launch.
  if (domain.rows() == 1) return {1, kBlockThreads, 1};
  // With fewer long rows under way at once, a later pass finds them in the cache.
  if (domain.columns() >= 32 * kWideBlockThreads) return {domain.rows(), kWideBlockThreads, 1};
  // About four vectors for each thread, but a whole warp as soon as there is work for one.
  const int64_t vectors = domain.columns() / lanes;
  const int64_t team = std::min(power_of_two(vectors),
                                std::clamp(power_of_two(vectors / 4), kWarpThreads, kBlockThreads));
  return {divide_up(domain.rows(), kBlockThreads / team), team, kBlockThreads / team};
}

// A block is as narrow as it takes to have enough of them, while it reads whole sectors and each
// thread has a few columns.
Geometry columns_geometry(const Domain& domain, int64_t lanes) {
  const int64_t vectors = domain.rows() / lanes;
  const int64_t narrowest = std::min(power_of_two(vectors), lanes == 1 ? int64_t{16} : 4);
  const int64_t width =
      std::min(kBlockThreads, std::max({narrowest, power_of_two(vectors / kEnoughBlocks),
                                        kBlockThreads / power_of_two(domain.columns() / 4)}));
  return {divide_up(vectors, width), width, kBlockThreads / width};
}

Geometry geometry_for(const Domain& domain, Schedule::Family family, int64_t lanes) {
  if (family == Schedule::Family::Rows) return rows_geometry(domain, lanes);
  if (family == Schedule::Family::Columns) return columns_geometry(domain, lanes);
  return {divide_up(domain.total() / lanes, kBlockThreads), kBlockThreads, 1};
}

// Room for each thread's accumulators: numbers of up to 64 bits, and perhaps their indices.
int64_t shared_bytes(const Body& body, const Schedule& schedule) {
  if (schedule.family == Schedule::Family::Pointwise) return 0;
  const bool has_index = std::ranges::any_of(body.statements, [](const Statement& statement) {
    return statement.op == graph::Op::ArgMax || statement.op == graph::Op::ArgMin;
  });
  const int64_t each = schedule.family == Schedule::Family::Columns ? schedule.lanes : 1;
  return schedule.geometry.threads_x * schedule.geometry.threads_y * each * (has_index ? 16 : 8);
}

// Unrolling costs time to compile, so it is kept for long loops with little work in each turn.
int64_t choose_unrolling(const Body& body, const Schedule& schedule) {
  constexpr int64_t kFewestElements = int64_t{1} << 20;
  constexpr int64_t kMostStatements = 1024;
  const Geometry& geometry = schedule.geometry;
  const bool by_rows = schedule.family == Schedule::Family::Rows;
  const int64_t turns =
      body.domain.columns() / (by_rows ? geometry.threads_x * schedule.lanes : geometry.threads_y);
  const int64_t unrolled = schedule.lanes == 1 ? 8 : 4;
  const bool pays = body.domain.total() >= kFewestElements && turns >= unrolled &&
                    std::ssize(body.statements) * schedule.lanes * unrolled <= kMostStatements;
  return pays ? unrolled : 1;
}

}  // namespace

std::optional<size_t> Schedule::inner_axis() const {
  const auto& axes = family == Family::Rows ? reduced : kept;
  return axes.empty() ? std::nullopt : std::optional(axes.back());
}

bool Schedule::is_vector(const Body& body, const Position& position) const {
  const auto inner = inner_axis();
  if (lanes == 1 || !inner || position.steps[*inner] != 1 || position.offset % lanes != 0)
    return false;
  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    if (axis != *inner && position.steps[axis] % lanes != 0) return false;
  }
  return std::all_of(position.terms.begin(), position.terms.end(), [&](const Position::Term& term) {
    return term.step % lanes == 0 && (body.statements[term.statement].varies >> *inner & 1) == 0;
  });
}

Schedule make_schedule(const Body& body) {
  Schedule schedule;
  const std::vector<MemoryAccess> accesses = accesses_of(body);
  const std::vector<size_t> order = axis_order(accesses);
  for (const size_t axis : order) {
    (body.domain.axes[axis].reduced ? schedule.reduced : schedule.kept).push_back(axis);
  }
  if (body.domain.reduces()) {
    const bool by_rows = body.domain.axes[order.back()].reduced;
    schedule.family = by_rows ? Schedule::Family::Rows : Schedule::Family::Columns;
  }
  if (!order.empty()) schedule.lanes = choose_lanes(body, accesses, order.back());
  schedule.wide_indices = needs_wide_indices(body);
  schedule.geometry = geometry_for(body.domain, schedule.family, schedule.lanes);
  schedule.geometry.shared_bytes = shared_bytes(body, schedule);
  schedule.unrolled = choose_unrolling(body, schedule);
  return schedule;
}

}  // namespace torch_ort::runtime::cuda
