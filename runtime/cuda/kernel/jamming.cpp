#include "runtime/cuda/kernel/jamming.h"

#include <algorithm>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/accesses.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace plan;
using Kind = Statement::Kind;

constexpr int64_t kFewestElements = 1 << 16;
constexpr int64_t kMostSharingRows = 8;
constexpr int64_t kMostNeighbours = 4;
constexpr int64_t kMostAccumulators = 20;
constexpr int64_t kMostStatements = 400;
constexpr int64_t kFewestRowsLeft = 128;

bool varies_along(const Statement& statement, size_t axis) {
  return (statement.varies >> axis & 1) != 0;
}

// Each point of the result does `factor` neighbours along the axis.
Body jam(const Body& body, size_t axis, int64_t factor) {
  Body jammed{body.domain};
  graph::Dim& size = jammed.domain.axes[axis].size;
  size = always_equal(size, factor) ? 1 : size / factor;
  const bool is_whole = size.is_number() && size == 1;
  std::vector<int> first_copy;
  const auto copy_of = [&](int id, int copy) {
    return first_copy[id] + (varies_along(body.statements[id], axis) ? copy : 0);
  };
  const auto shift = [&](Position& position, int copy) {
    for (Position::Term& term : position.terms) term.statement = copy_of(term.statement, copy);
    if (position.steps.empty()) return;
    position.offset += position.steps[axis] * copy;
    position.steps[axis] *= is_whole ? 0 : factor;
  };
  for (const Statement& statement : body.statements) {
    first_copy.push_back(static_cast<int>(jammed.statements.size()));
    for (int copy = 0; copy < (varies_along(statement, axis) ? factor : 1); ++copy) {
      Statement& added = jammed.statements.emplace_back(statement);
      for (int& operand : added.operands) operand = copy_of(operand, copy);
      shift(added.position, copy);
      if (is_whole) added.varies &= ~(uint64_t{1} << axis);
    }
  }
  for (const Store& store : body.stores) {
    for (int copy = 0; copy < factor; ++copy) {
      Store& added = jammed.stores.emplace_back(store);
      added.statement = copy_of(store.statement, copy);
      shift(added.position, copy);
    }
  }
  return jammed;
}

bool has_room(const Body& body, size_t axis, int64_t factor) {
  int64_t statements = 0;
  int64_t accumulators = 0;
  for (const Statement& statement : body.statements) {
    const int64_t copies = varies_along(statement, axis) ? factor : 1;
    statements += copies;
    if (statement.kind == Kind::Reduce) accumulators += copies;
  }
  return statements <= kMostStatements && accumulators <= kMostAccumulators;
}

// Whether the rows along an axis have more in common than one load and its cast.
bool share_much(const Body& body, size_t axis, size_t inner) {
  return std::ranges::count_if(body.statements, [&](const Statement& statement) {
           return varies_along(statement, inner) && !varies_along(statement, axis) &&
                  statement.kind != Kind::Index;
         }) > 2;
}

}  // namespace

std::optional<Body> unroll_and_jam(const Body& body) {
  if (!body.domain.reduces() || !reaches(body.domain.total(), kFewestElements)) return std::nullopt;
  const std::vector<MemoryAccess> accesses = accesses_of(body);
  const MemoryAccess& leader = leading_access(body.domain, accesses);
  const std::vector<size_t> order = axis_order(leader);
  const auto& axes = body.domain.axes;
  std::optional<Body> jammed;
  const auto try_jam = [&](size_t axis, int64_t factor) {
    const Body& current = jammed ? *jammed : body;
    const bool fits = has_room(current, axis, factor);
    if (fits) jammed = jam(current, axis, factor);
    return fits;
  };
  // First the rows that read the same part of the largest operand.
  std::optional<size_t> nearest;
  for (const size_t axis : order) {
    if (axes[axis].reduced) continue;
    if (leader.moves_along(axis)) {
      nearest = axis;
    } else if (const auto size = steady(axes[axis].size); size && *size <= kMostSharingRows) {
      try_jam(axis, *size);
    }
  }
  // Then neighbouring rows of that operand, if they are in a product with the same other rows.
  const auto is_row_of_products = [&](const Store& store) {
    return store.position.steps[order.back()] == 0;
  };
  if (!nearest || !axes[order.back()].reduced ||
      !std::ranges::all_of(body.stores, is_row_of_products) ||
      !(share_much(jammed ? *jammed : body, *nearest, order.back()) ||
        (leader.item_bytes == 1 && accesses.size() > 2))) {
    return jammed;
  }
  for (int64_t factor = kMostNeighbours; factor > 1; factor /= 2) {
    const graph::Dim& rows = axes[*nearest].size;
    if (guess(rows) >= factor * kFewestRowsLeft && always_divides(factor, rows) &&
        try_jam(*nearest, factor)) {
      break;
    }
  }
  return jammed;
}

}  // namespace torch_ort::runtime::cuda
