#include "runtime/export/size_algebra.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "runtime/graph/rewrite.h"

namespace torch_ort::runtime::exporting {
namespace {

using namespace graph;
using Monomial = std::vector<size_t>;
using Polynomial = std::map<Monomial, int64_t>;

void add_term(Polynomial& p, const Monomial& term, int64_t coefficient) {
  if ((p[term] += coefficient) == 0) p.erase(term);
}

Polynomial constant(int64_t number) {
  return number == 0 ? Polynomial() : Polynomial{{{}, number}};
}

int64_t constant_term(const Polynomial& p) { return p.contains({}) ? p.at({}) : 0; }

bool is_constant(const Polynomial& p) { return p == constant(constant_term(p)); }

Polynomial plus(Polynomial a, const Polynomial& b, int64_t factor = 1) {
  for (const auto& [term, coefficient] : b) add_term(a, term, coefficient * factor);
  return a;
}

Polynomial times(const Polynomial& a, const Polynomial& b) {
  Polynomial product;
  for (const auto& [first, x] : a) {
    for (const auto& [second, y] : b) {
      Monomial term;
      std::ranges::merge(first, second, std::back_inserter(term));
      add_term(product, term, x * y);
    }
  }
  return product;
}

}  // namespace

Shape SizeAlgebra::simplify(Shape shape) {
  for (Dim& size : shape) {
    if (!size.is_number()) size = simplify(size);
  }
  return shape;
}

Graph SizeAlgebra::simplify(const Graph& graph) {
  return rewrite(graph, [&](Builder& g, const Node& node, const Values& inputs) {
    Node simpler = node;
    simpler.type.shape = simplify(node.type.shape);
    for (Shape& sizes : simpler.sizes) sizes = simplify(sizes);
    const bool is_number = node.op == Op::Size && simpler.sizes[0][0].is_number();
    return is_number ? g.constant(DType::Int64, simpler.sizes[0][0].number())
                     : g.copy(simpler, inputs);
  });
}

Polynomial SizeAlgebra::expand(const Dim& dim) {
  if (dim.is_number()) return constant(dim.number());
  if (dim.kind() == Kind::Symbol)
    return atom(Kind::Symbol, constant(dim.symbol_index()), {}, is_axis_.at(dim.symbol_index()));
  const Polynomial a = expand(dim.left());
  const Polynomial b = expand(dim.right());
  switch (dim.kind()) {
    case Kind::Add: return plus(a, b);
    case Kind::Mul: return times(a, b);
    case Kind::FloorDiv: return divide(a, b);
    default: return extreme(dim.kind(), a, b);
  }
}

Polynomial SizeAlgebra::divide(const Polynomial& a, const Polynomial& b) {
  if (is_constant(b) && constant_term(b) > 0) return divide(a, constant_term(b));
  if (b.size() == 1) {
    const auto& [factors, divisor] = *b.begin();
    Polynomial quotient;
    for (const auto& [term, coefficient] : a) {
      Monomial rest;
      std::ranges::set_difference(term, factors, std::back_inserter(rest));
      add_term(quotient, rest, coefficient / divisor);
    }
    if (times(quotient, b) == a) return quotient;
  }
  return atom(Kind::FloorDiv, a, b, is_nonnegative(a) && is_nonnegative(b));
}

// Whole multiples of the divisor leave the dividend, so its constant term ends up under the divisor
// and not negative.
Polynomial SizeAlgebra::divide(const Polynomial& a, int64_t divisor) {
  const int64_t wholes = (Dim(constant_term(a)) / divisor).number();
  const int64_t offset = constant_term(a) - wholes * divisor;
  Polynomial quotient = constant(wholes);
  Polynomial rest;
  int64_t common = divisor;
  for (const auto& [term, coefficient] : a) {
    if (term.empty()) continue;
    if (coefficient % divisor == 0) {
      add_term(quotient, term, coefficient / divisor);
    } else {
      add_term(rest, term, coefficient);
      common = std::gcd(common, coefficient);
    }
  }
  if (rest.empty()) return quotient;
  for (auto& [term, coefficient] : rest) coefficient /= common;
  const Polynomial addend = constant(offset / common);
  divisor /= common;

  const auto& [term, coefficient] = *rest.begin();
  if (rest.size() == 1 && term.size() == 1 && coefficient == 1) {
    const Atom inner = atoms_[term[0]];
    if (inner.dim.kind() == Kind::FloorDiv && is_constant(inner.right) &&
        constant_term(inner.right) > 0) {
      return plus(quotient, divide(plus(inner.left, times(addend, inner.right)),
                                   divisor * constant_term(inner.right)));
    }
  }
  return plus(quotient,
              atom(Kind::FloorDiv, plus(rest, addend), constant(divisor), is_nonnegative(rest)));
}

Polynomial SizeAlgebra::extreme(Kind kind, const Polynomial& a, const Polynomial& b) {
  const bool is_max = kind == Kind::Max;
  if (is_nonnegative(plus(a, b, -1))) return is_max ? a : b;
  if (is_nonnegative(plus(b, a, -1))) return is_max ? b : a;
  const int nonnegatives = int{is_nonnegative(a)} + int{is_nonnegative(b)};
  return atom(kind, std::max(a, b), std::min(a, b), nonnegatives >= (is_max ? 1 : 2));
}

Polynomial SizeAlgebra::atom(Kind kind, const Polynomial& a, const Polynomial& b,
                             bool is_nonnegative) {
  const auto [entry, is_new] = indices_.try_emplace({kind, a, b}, atoms_.size());
  if (is_new) {
    const Dim dim = kind == Kind::Symbol ? Dim::symbol(constant_term(a))
                                         : Dim::combine(kind, to_dim(a), to_dim(b));
    atoms_.push_back({dim, is_nonnegative, a, b});
  }
  return {{Monomial{entry->second}, 1}};
}

bool SizeAlgebra::is_nonnegative(const Polynomial& p) const {
  return std::ranges::all_of(p, [&](const auto& entry) {
    return entry.second > 0 &&
           std::ranges::all_of(entry.first, [&](size_t i) { return atoms_[i].is_nonnegative; });
  });
}

// The terms that are subtracted come last, so that each takes one Sub.
Dim SizeAlgebra::to_dim(const Polynomial& p) const {
  Dim added = 0;
  Dim subtracted = 0;
  for (const auto& [term, coefficient] : p) {
    if (term.empty()) continue;
    Dim product = 1;
    for (const size_t index : term) product *= atoms_[index].dim;
    (coefficient > 0 ? added : subtracted) += product * std::abs(coefficient);
  }
  return added + constant_term(p) - subtracted;
}

}  // namespace torch_ort::runtime::exporting
