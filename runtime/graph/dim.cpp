#include "runtime/graph/dim.h"

#include <algorithm>
#include <numeric>

#include "runtime/graph/ensure.h"

namespace torch_ort::graph {
namespace {

int64_t apply(Dim::Kind kind, int64_t a, int64_t b) {
  switch (kind) {
    case Dim::Kind::Add: return a + b;
    case Dim::Kind::Mul: return a * b;
    case Dim::Kind::Min: return std::min(a, b);
    case Dim::Kind::Max: return std::max(a, b);
    case Dim::Kind::FloorDiv:
      ensure(b != 0, "a size was divided by zero");
      return a / b - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
    default: internal_error("not a size operator");
  }
}

}  // namespace

Dim Dim::symbol(int64_t index) {
  Dim dim(index);
  dim.kind_ = Kind::Symbol;
  return dim;
}

Dim Dim::combine(Kind kind, const Dim& a, const Dim& b) {
  if (a.is_number() && b.is_number()) return apply(kind, a.number_, b.number_);
  if (a.is_number() && kind != Kind::FloorDiv) return combine(kind, b, a);
  if (kind == Kind::Add && b == 0) return a;
  if ((kind == Kind::Mul || kind == Kind::FloorDiv) && b == 1) return a;
  if (kind == Kind::Mul && b == 0) return 0;
  if ((kind == Kind::Min || kind == Kind::Max) && a == b) return a;
  Dim dim;
  dim.kind_ = kind;
  dim.operands_ = std::make_shared<const std::vector<Dim>>(std::vector<Dim>{a, b});
  return dim;
}

int64_t Dim::number() const {
  if (!is_number()) throw SymbolicSize();
  return number_;
}

int64_t Dim::evaluate(std::span<const int64_t> symbols) const {
  if (is_number()) return number_;
  if (kind_ == Kind::Symbol) return symbols[number_];
  return apply(kind_, left().evaluate(symbols), right().evaluate(symbols));
}

bool operator==(const Dim& a, const Dim& b) {
  if (a.kind_ != b.kind_ || a.number_ != b.number_) return false;
  return a.operands_ == b.operands_ || *a.operands_ == *b.operands_;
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

Ints evaluate(const Shape& shape, std::span<const int64_t> symbols) {
  Ints numbers;
  numbers.reserve(shape.size());
  for (const Dim& dim : shape) numbers.push_back(dim.evaluate(symbols));
  return numbers;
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
