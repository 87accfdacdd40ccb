#pragma once

// Brings symbolic sizes to a normal form, so that equal ones look alike and take few nodes to
// compute. For example, two strided layers give ((n - 1) / 2 + 1 - 1) / 2 + 1, which is (n + 3)
// / 4.

#include <map>
#include <tuple>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::exporting {

class SizeAlgebra {
 public:
  // By symbol. An axis is never negative, but an integer that was read from a tensor may be.
  explicit SizeAlgebra(std::vector<bool> is_axis) : is_axis_(std::move(is_axis)) {}

  graph::Dim simplify(const graph::Dim& dim) { return to_dim(expand(dim)); }
  graph::Shape simplify(graph::Shape shape);
  graph::Graph simplify(const graph::Graph& graph);
  // False means that it is not known. Any axis may be 0.
  bool is_nonnegative(const graph::Dim& dim) { return is_nonnegative(expand(dim)); }

 private:
  using Kind = graph::Dim::Kind;
  using Monomial = std::vector<size_t>;  // the sorted indices of its atoms
  using Polynomial = std::map<Monomial, int64_t>;

  // A symbol, or a quotient, minimum or maximum that cannot be worked out.
  struct Atom {
    graph::Dim dim;
    bool is_nonnegative;
    Polynomial left;
    Polynomial right;
  };

  Polynomial expand(const graph::Dim& dim);
  Polynomial divide(const Polynomial& a, const Polynomial& b);
  Polynomial divide(const Polynomial& a, int64_t divisor);
  Polynomial extreme(Kind kind, const Polynomial& a, const Polynomial& b);
  Polynomial atom(Kind kind, const Polynomial& a, const Polynomial& b, bool is_nonnegative);
  bool is_nonnegative(const Polynomial& p) const;
  graph::Dim to_dim(const Polynomial& p) const;

  std::vector<bool> is_axis_;
  std::vector<Atom> atoms_;
  std::map<std::tuple<Kind, Polynomial, Polynomial>, size_t> indices_;
};

}  // namespace torch_ort::runtime::exporting
