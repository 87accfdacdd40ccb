#include "runtime/graph/size_queries.h"

#include <algorithm>

#include "runtime/graph/size_table.h"

namespace torch_ort::graph {
namespace {

constexpr int64_t kRoomToGrow = 8;

}  // namespace

bool always_equal(const Dim& a, const Dim& b) {
  SizeTable* table = table_of(a, b);
  return table != nullptr ? table->assume(SizeTable::Relation::Equal, a, b) : a == b;
}

bool always_equal(const Shape& a, const Shape& b) {
  return std::ranges::equal(a, b, [](const Dim& x, const Dim& y) { return always_equal(x, y); });
}

bool always_at_most(const Dim& a, const Dim& b) {
  SizeTable* table = table_of(a, b);
  return table != nullptr ? table->assume(SizeTable::Relation::AtMost, a, b) : a <= b;
}

bool always_divides(const Dim& divisor, const Dim& number) {
  return always_equal(number / divisor * divisor, number);
}

std::optional<int64_t> steady(const Dim& dim) {
  const int64_t value = guess(dim);
  return always_equal(dim, value) ? std::optional(value) : std::nullopt;
}

int64_t upper_bound(const Dim& dim) {
  if (const auto value = steady(dim)) return *value;
  const int64_t bound = kRoomToGrow * guess(dim);
  always_at_most(dim, bound);
  return bound;
}

bool reaches(const Dim& dim, int64_t threshold) {
  return guess(dim) >= threshold || !always_at_most(dim, kRoomToGrow * threshold);
}

int64_t guess(const Dim& dim) {
  return dim.table() != nullptr ? dim.table()->greatest(dim) : dim.number();
}

}  // namespace torch_ort::graph
