#include "runtime/plan/domain.h"

#include <algorithm>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using graph::Dim;

Dim count(const Domain& domain, bool reduced) {
  Dim product = 1;
  for (const Domain::Axis& axis : domain.axes) {
    if (axis.reduced == reduced) product *= axis.size;
  }
  return product;
}

}  // namespace

Domain Domain::between(const graph::Shape& full, const graph::Shape& kept) {
  Domain domain;
  const size_t missing = full.size() - kept.size();
  for (size_t axis = 0; axis < full.size(); ++axis) {
    if (full[axis] == 1) continue;
    const bool reduced = axis < missing || kept[axis - missing] == 1;
    if (domain.axes.empty() || domain.axes.back().reduced != reduced) {
      domain.axes.push_back({1, reduced});
    }
    domain.axes.back().size *= full[axis];
  }
  return domain;
}

Dim Domain::rows() const { return count(*this, false); }
Dim Domain::columns() const { return count(*this, true); }
bool Domain::reduces() const { return std::ranges::any_of(axes, &Axis::reduced); }

bool always_equal(const Domain& a, const Domain& b) {
  return std::ranges::equal(a.axes, b.axes, [](const Domain::Axis& x, const Domain::Axis& y) {
    return x.reduced == y.reduced && always_equal(x.size, y.size);
  });
}

std::optional<Domain> join(const Domain& a, const Domain& b) {
  if (always_equal(a, b)) return a;
  if (a.reduces() == b.reduces()) return std::nullopt;
  const Domain& reduction = a.reduces() ? a : b;
  const Dim elements = a.reduces() ? b.total() : a.total();
  if (always_equal(elements, reduction.total()) || always_equal(elements, reduction.rows())) {
    return reduction;
  }
  return std::nullopt;
}

}  // namespace torch_ort::runtime::plan
