#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace torch_ort::graph {

// Thrown by Dim::number(). A rule that needs to know a size thereby declines a symbolic one.
struct SymbolicSize : std::runtime_error {
  SymbolicSize() : std::runtime_error("a symbolic size was used where a number is needed") {}
};

class SizeTable;

// An integer that comes from sizes. Rules and the planner do arithmetic on Dims without knowing
// which of these they hold:
//
// - A number.
// - An expression in the symbols of an FX graph. It has no value yet, so it equals only what it
//   evidently equals, and any other question throws SymbolicSize.
// - A tracked size, which is an entry of a SizeTable. A question is answered for its present value,
//   and leaves a guard, so that the plan is used only where the answer is the same.
//
// size_queries.h has the questions that leave fewer guards.
class Dim {
 public:
  enum class Kind : uint8_t { Number, Symbol, Tracked, Add, Mul, FloorDiv, Min, Max, PowerOfTwo };

  Dim(int64_t number = 0) : number_(number) {}
  static Dim symbol(int64_t index);
  static Dim combine(Kind kind, const Dim& a, const Dim& b);

  Kind kind() const { return kind_; }
  bool is_number() const { return kind_ == Kind::Number; }
  int64_t number() const { return is_number() ? number_ : fix(); }
  // Of a symbol, or of a tracked size in its table.
  int64_t symbol_index() const { return number_; }
  SizeTable* table() const { return table_; }
  const Dim& left() const { return operands_->front(); }
  const Dim& right() const { return operands_->back(); }

  // `values` are those of the symbols, or of the table's entries.
  int64_t evaluate(std::span<const int64_t> values) const {
    if (is_number()) return number_;
    return operands_ ? apply(kind_, left().evaluate(values), right().evaluate(values))
                     : values[number_];
  }
  Dim substitute(std::span<const Dim> symbols) const;

  friend bool operator==(const Dim& a, const Dim& b) {
    return a.is_number() && b.is_number() ? a.number_ == b.number_ : a.equals(b);
  }
  friend bool operator<(const Dim& a, const Dim& b) {
    return a.is_number() && b.is_number() ? a.number_ < b.number_ : a.is_less_than(b);
  }

 private:
  friend SizeTable;

  Dim(SizeTable& table, int64_t entry) : kind_(Kind::Tracked), number_(entry), table_(&table) {}
  static int64_t apply(Kind kind, int64_t a, int64_t b);
  int64_t fix() const;
  bool equals(const Dim& other) const;
  bool is_less_than(const Dim& other) const;

  Kind kind_ = Kind::Number;
  int64_t number_;
  SizeTable* table_ = nullptr;
  std::shared_ptr<const std::vector<Dim>> operands_;
};

inline Dim operator+(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Add, a, b); }
inline Dim operator*(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Mul, a, b); }
inline Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
inline Dim operator/(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::FloorDiv, a, b); }
inline Dim operator%(const Dim& a, const Dim& b) { return a - a / b * b; }
inline Dim& operator+=(Dim& a, const Dim& b) { return a = a + b; }
inline Dim& operator*=(Dim& a, const Dim& b) { return a = a * b; }
inline bool operator>(const Dim& a, const Dim& b) { return b < a; }
inline bool operator<=(const Dim& a, const Dim& b) { return !(b < a); }
inline bool operator>=(const Dim& a, const Dim& b) { return !(a < b); }
inline Dim divide_up(const Dim& a, const Dim& b) { return (a + b - 1) / b; }
// The least one that is not under `least`.
inline Dim power_of_two(const Dim& least) { return Dim::combine(Dim::Kind::PowerOfTwo, least, 0); }
inline Dim min(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Min, a, b); }
inline Dim max(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Max, a, b); }

using Shape = std::vector<Dim>;
using Ints = std::vector<int64_t>;

Dim product(std::span<const Dim> dims);
Shape broadcast_shapes(const Shape& a, const Shape& b);
Shape to_shape(std::span<const int64_t> numbers);
Ints to_ints(const Shape& shape);
Ints evaluate(const Shape& shape, std::span<const int64_t> values);
Shape substitute(Shape shape, std::span<const Dim> symbols);

// The integers from `begin` up to, but not including, `end`.
Ints axis_range(int64_t begin, int64_t end);
Ints inverse_permutation(const Ints& permutation);

template <class T>
std::vector<T> permuted(const std::vector<T>& items, const Ints& permutation) {
  std::vector<T> result;
  result.reserve(permutation.size());
  for (const int64_t from : permutation) result.push_back(items[from]);
  return result;
}

template <class T>
std::vector<T> contiguous_strides(const std::vector<T>& sizes) {
  std::vector<T> strides(sizes.size(), T{1});
  for (size_t axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * sizes[axis - 1];
  }
  return strides;
}

}  // namespace torch_ort::graph
