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

// An integer that comes from sizes: a number, or an expression in symbols that get their values
// when the graph is called. Rules do arithmetic on Dims without knowing which they hold.
class Dim {
 public:
  enum class Kind : uint8_t { Number, Symbol, Add, Mul, FloorDiv, Min, Max };

  Dim(int64_t number = 0) : number_(number) {}
  static Dim symbol(int64_t index);
  static Dim combine(Kind kind, const Dim& a, const Dim& b);

  Kind kind() const { return kind_; }
  bool is_number() const { return kind_ == Kind::Number; }
  int64_t number() const;
  int64_t symbol_index() const { return number_; }
  const Dim& left() const { return operands_->front(); }
  const Dim& right() const { return operands_->back(); }

  int64_t evaluate(std::span<const int64_t> symbols) const;

  // True when equality is evident. Two Dims that compare unequal may still take one value.
  friend bool operator==(const Dim& a, const Dim& b);

 private:
  Kind kind_ = Kind::Number;
  int64_t number_;
  std::shared_ptr<const std::vector<Dim>> operands_;
};

inline Dim operator+(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Add, a, b); }
inline Dim operator*(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Mul, a, b); }
inline Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
inline Dim operator/(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::FloorDiv, a, b); }
inline Dim min(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Min, a, b); }
inline Dim max(const Dim& a, const Dim& b) { return Dim::combine(Dim::Kind::Max, a, b); }

using Shape = std::vector<Dim>;
using Ints = std::vector<int64_t>;

Dim product(std::span<const Dim> dims);
Shape broadcast_shapes(const Shape& a, const Shape& b);
Shape to_shape(std::span<const int64_t> numbers);
Ints to_ints(const Shape& shape);
Ints evaluate(const Shape& shape, std::span<const int64_t> symbols);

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
