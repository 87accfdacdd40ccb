#include "runtime/graph/dim.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/graph/ensure.h"
#include "runtime/graph/size_table.h"

namespace torch_ort::graph {

// A table is evaluated before its guards are tested, so any operands must give some result.
int64_t Dim::apply(Kind kind, int64_t a, int64_t b) {
  const auto bits = [](int64_t x) { return static_cast<uint64_t>(x); };
  switch (kind) {
    case Kind::Add: return static_cast<int64_t>(bits(a) + bits(b));
    case Kind::Mul: return static_cast<int64_t>(bits(a) * bits(b));
    case Kind::Min: return std::min(a, b);
    case Kind::Max: return std::max(a, b);
    case Kind::PowerOfTwo:
      return static_cast<int64_t>(std::bit_ceil(bits(std::max<int64_t>(a, 1))));
    case Kind::FloorDiv:
      if (b == 0 || b == -1) return apply(Kind::Mul, a, b);
      return a / b - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
    default: internal_error("not a size operator");
  }
}

Dim Dim::symbol(int64_t index) {
  Dim dim(index);
  dim.kind_ = Kind::Symbol;
  return dim;
}

Dim Dim::combine(Kind kind, const Dim& a, const Dim& b) {
  ensure(kind != Kind::FloorDiv || b != 0, "a size was divided by zero");
  if (a.is_number() && b.is_number()) return apply(kind, a.number_, b.number_);
  if (a.is_number() && kind != Kind::FloorDiv) return combine(kind, b, a);
  const auto is = [](const Dim& x, int64_t number) { return x.is_number() && x.number_ == number; };
  if (kind == Kind::Add && is(b, 0)) return a;
  if ((kind == Kind::Mul || kind == Kind::FloorDiv) && is(b, 1)) return a;
  if ((kind == Kind::Mul && is(b, 0)) || is(a, 0)) return 0;
  if (SizeTable* table = table_of(a, b)) return table->combine(kind, a, b);
  if ((kind == Kind::Min || kind == Kind::Max) && a == b) return a;
  Dim dim;
  dim.kind_ = kind;
  dim.operands_ = std::make_shared<const std::vector<Dim>>(std::vector<Dim>{a, b});
  return dim;
}

Dim Dim::substitute(std::span<const Dim> symbols) const {
  if (kind_ == Kind::Symbol) return symbols[number_];
  if (!operands_) return *this;
  return combine(kind_, left().substitute(symbols), right().substitute(symbols));
}

int64_t Dim::fix() const {
  if (table_ == nullptr) throw SymbolicSize();
  return table_->fix(*this);
}

bool Dim::equals(const Dim& other) const {
  if (SizeTable* table = table_of(*this, other)) {
    return table->decide(SizeTable::Relation::Equal, *this, other);
  }
  if (kind_ != other.kind_ || number_ != other.number_) return false;
  return operands_ == other.operands_ || *operands_ == *other.operands_;
}

bool Dim::is_less_than(const Dim& other) const {
  SizeTable* table = table_of(*this, other);
  if (table == nullptr) throw SymbolicSize();
  return table->decide(SizeTable::Relation::Less, *this, other);
}

Dim product(std::span<const Dim> dims) {
  return std::accumulate(dims.begin(), dims.end(), Dim(1), std::multiplies<>());
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape result = a;
  for (size_t axis = 0; axis < b.size(); ++axis) {
    Dim& size = result[a.size() - b.size() + axis];
    const Dim& other = b[axis];
    if (other == 1 || other == size) continue;
    if (size == 1 || (other.is_number() && !size.is_number())) {
      size = other;
    } else if (!size.is_number()) {
      size = max(size, other);
    } else {
      ensure(!other.is_number(), "shapes that do not broadcast reached the graph");
    }
  }
  return result;
}

Shape to_shape(std::span<const int64_t> numbers) { return {numbers.begin(), numbers.end()}; }

Ints to_ints(const Shape& shape) {
  Ints numbers;
  numbers.reserve(shape.size());
  for (const Dim& dim : shape) numbers.push_back(dim.number());
  return numbers;
}

Ints evaluate(const Shape& shape, std::span<const int64_t> values) {
  Ints numbers;
  numbers.reserve(shape.size());
  for (const Dim& dim : shape) numbers.push_back(dim.evaluate(values));
  return numbers;
}

Shape substitute(Shape shape, std::span<const Dim> symbols) {
  for (Dim& dim : shape) dim = dim.substitute(symbols);
  return shape;
}

Ints axis_range(int64_t begin, int64_t end) {
  Ints axes(std::max<int64_t>(end - begin, 0));
  std::iota(axes.begin(), axes.end(), begin);
  return axes;
}

Ints inverse_permutation(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (int64_t to = 0; to < std::ssize(permutation); ++to) inverse[permutation[to]] = to;
  return inverse;
}

}  // namespace torch_ort::graph
