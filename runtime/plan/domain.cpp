#include "runtime/plan/domain.h"

namespace torch_ort::runtime::plan {
namespace {

int64_t count(const Domain& domain, bool reduced) {
  int64_t product = 1;
  for (const Domain::Axis& axis : domain.axes) {
    if (axis.reduced == reduced) product *= axis.size;
  }
  return product;
}

}  // namespace

Domain Domain::between(const graph::Ints& full, const graph::Ints& kept) {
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

int64_t Domain::rows() const { return count(*this, false); }
int64_t Domain::columns() const { return count(*this, true); }

std::optional<Domain> join(const Domain& a, const Domain& b) {
  if (a == b) return a;
  if (a.reduces() == b.reduces()) return std::nullopt;
  const Domain& reduction = a.reduces() ? a : b;
  const int64_t elements = a.reduces() ? b.total() : a.total();
  if (elements == reduction.total() || elements == reduction.rows()) return reduction;
  return std::nullopt;
}

}  // namespace torch_ort::runtime::plan
