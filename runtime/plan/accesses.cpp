#include "runtime/plan/accesses.h"

#include <algorithm>
#include <limits>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using graph::Dim;

MemoryAccess access_at(const Body& body, const Position& position, graph::DType dtype) {
  MemoryAccess access{&position, graph::info(dtype).bytes, 0};
  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    if (position.steps[axis] != 0) access.varies |= uint64_t{1} << axis;
  }
  for (const auto& term : position.terms) access.varies |= body.statements[term.statement].varies;
  return access;
}

}  // namespace

std::vector<MemoryAccess> accesses_of(const Body& body) {
  std::vector<MemoryAccess> accesses;
  for (const Statement& statement : body.statements) {
    if (statement.kind != Statement::Kind::Load) continue;
    accesses.push_back(access_at(body, statement.position, statement.dtype));
  }
  const auto loads = std::ssize(accesses);
  for (const Store& store : body.stores) {
    accesses.push_back(access_at(body, store.position, body.statements[store.statement].dtype));
  }
  if (!body.domain.reduces())
    std::rotate(accesses.begin(), accesses.begin() + loads, accesses.end());
  return accesses;
}

const MemoryAccess& leading_access(const Domain& domain,
                                   const std::vector<MemoryAccess>& accesses) {
  return *std::ranges::max_element(accesses, {}, [&](const MemoryAccess& access) {
    int64_t elements = 1;
    for (size_t axis = 0; axis < domain.axes.size(); ++axis) {
      if (access.moves_along(axis)) elements *= guess(domain.axes[axis].size);
    }
    return std::pair(elements, -std::ranges::count(access.position->steps, Dim(0)));
  });
}

std::vector<size_t> axis_order(const MemoryAccess& access) {
  const graph::Shape& steps = access.position->steps;
  std::vector<size_t> order;
  for (size_t axis = 0; axis < steps.size(); ++axis) order.push_back(axis);
  const auto rank = [&](size_t axis) {
    return steps[axis] == 0 ? std::numeric_limits<int64_t>::max() : guess(steps[axis]);
  };
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return rank(a) > rank(b); });
  return order;
}

}  // namespace torch_ort::runtime::plan
