#include "runtime/ort/workarounds.h"

#include <cmath>
#include <numbers>
#include <optional>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::ort {
namespace {

using namespace graph;

// Integer sums go through float64 and saturate, but a running sum is exact and wraps.
Value exact_sum(Value x, const Ints& axes) {
  for (const int64_t axis : axes) x = narrow(cumsum(x, axis), axis, x.size(axis) - 1, 1);
  return x;
}

// ONNX Runtime adds one term at a time, or along the innermost axes one vector at a time. In
// float32, a million equal terms are then 1% off.
bool is_long_sum(const Node& node, Value x) {
  constexpr int64_t kMostAdditions = 2048;
  constexpr int64_t kLanes = 16;
  const bool is_scan = node.op == Op::CumSum;
  const Ints axes = is_scan ? Ints{node.attribute<int64_t>("axis")} : node.attribute<Ints>("axes");
  Dim terms = 1;
  for (const int64_t axis : axes) terms = terms * x.size(axis);
  const bool is_innermost = !is_scan && axes == axis_range(x.rank() - std::ssize(axes), x.rank());
  return !has_value(terms) || reaches(terms, kMostAdditions * (is_innermost ? kLanes : 1));
}

std::optional<Value> sum_in_float64(const Node& node, Values x) {
  if (node.type.dtype == DType::Float64 || !is_long_sum(node, x[0])) return std::nullopt;
  Node wide = node;
  wide.type.dtype = DType::Float64;
  x[0] = cast(x[0], DType::Float64);
  return cast(x[0].builder().copy(wide, x), node.type.dtype);
}

// The int64 ReduceMax and ReduceMin misorder values whose low halves differ in the top bit.
Value extremum_by_index(Op op, Value x, const Ints& axes) {
  for (const int64_t axis : axes) {
    x = gather_elements(x, reduce(op == Op::ReduceMax ? Op::ArgMax : Op::ArgMin, x, {axis}), axis);
  }
  return x;
}

bool is_plain_number(Value x) {
  const auto is_minus_zero = [](auto number) { return number == 0 && std::signbit(number); };
  return x.node().op == Op::Constant && !std::visit(is_minus_zero, x.node().literal());
}

// Where turns a -0.0 from its first branch into 0.0, and keeps one from its second. No condition is
// a Not, which ONNX Runtime would remove by swapping the branches.
Value where_with_signed_zeros(Value condition, Value a, Value b) {
  for (; condition.node().op == Op::Not; condition = condition.input(0)) std::swap(a, b);
  if (is_plain_number(a)) return where(condition, a, b);
  const Value opposite = condition ^ 1;
  if (is_plain_number(b)) return where(opposite, b, a);
  return where(opposite, 1, a) * where(condition, 1, b);
}

// TopK has no place for NaN. A narrower type leaves room for it above infinity, and float64 takes
// a second stable sort.
Value top_k_with_nan(const Node& node, Value x) {
  Builder& g = x.builder();
  if (x.dtype() != DType::Float64) {
    return g.copy(node, {where(is_nan(x), kInfinity, minimum(cast(x, DType::Float64), 1e300))});
  }
  const int64_t axis = node.attribute<int64_t>("axis");
  const Value order = top_k(where(is_nan(x), kInfinity, x), axis, x.size(axis),
                            node.attribute<int64_t>("largest") != 0);
  const Value flags = cast(gather_elements(is_nan(x), order, axis), DType::Int32);
  return gather_elements(order, g.copy(node, {flags}), axis);
}

std::optional<Value> scatter_with_nan(const Node& node, const Values& x) {
  const std::string reduction =
      node.find("reduction") ? node.attribute<std::string>("reduction") : "";
  if (reduction != "max" && reduction != "min") return std::nullopt;
  const auto flags = [](Value values) { return cast(is_nan(values), DType::Float32); };
  const Value seen = scatter_add(flags(x[0]), x[1], flags(x[2]), node.attribute<int64_t>("axis"));
  return where(seen > 0, kNaN, x[0].builder().copy(node, x));
}

// ONNX Runtime's float64 sine has no correct digits near multiples of pi other than 0. Below this
// angle, the half turns can be taken off exactly first.
constexpr double kLargestExactAngle = 1e8;

// The sine of x - (turns + shift) pi, negated for odd `turns`. All parts of pi but the last are
// short.
Value reduced_sin(Value x, Value turns, double shift) {
  for (const double part : {0x1.921fb5p+1, 0x1.110b46p-25, 0x1.1a6263p-53, 0x1.8a2e03707344ap-80})
    x = x - (turns + shift) * part;
  return sin(x) * (1 - 2 * (turns - 2 * floor(0.5 * turns)));
}

Value sin_in_float64(Value x) {
  const Value reduced = reduced_sin(x, floor(x * std::numbers::inv_pi + 0.5), 0);
  return where((abs(x) > 1) & (abs(x) < kLargestExactAngle), reduced, sin(x));
}

// Release 1.24 has no float64 kernel. The quotient keeps more digits near the zeros.
Value cos_in_float64(Value x) {
  const Value half = sin(0.5 * x);
  const Value difference = 1 - 2 * half * half;
  const Value large =
      where((abs(difference) < 0.5) & (abs(x) < 1e300), sin(2 * x) / (2 * sin(x)), difference);
  return where(abs(x) < kLargestExactAngle, -reduced_sin(x, floor(x * std::numbers::inv_pi), 0.5),
               large);
}

// There is only a float32 kernel. The tangent of its error is that error, to the last digit.
Value atan_in_float64(Value x) {
  const Value rough = cast(atan(cast(x, DType::Float32)), DType::Float64);
  const Value finite = maximum(minimum(x, 1e300), -1e300);
  const Value cosine = cos_in_float64(rough);
  const Value error = (finite * cosine - sin(rough)) / (cosine + finite * sin(rough));
  return where_with_signed_zeros(x == 0, x, rough + error);
}

// ReduceMax, ReduceMin, ArgMax, ArgMin and MaxPool drop NaN, so each is repeated over IsNaN.
std::optional<Value> correct_floating(Builder& g, const Node& node, const Values& x) {
  const auto has_nan = [&] { return any(is_nan(x[0]), node.attribute<Ints>("axes")); };
  switch (node.op) {
    case Op::ReduceMax:
    case Op::ReduceMin: return where(has_nan(), kNaN, g.copy(node, x));
    case Op::ArgMax:
    case Op::ArgMin: {
      const Value flags = cast(is_nan(x[0]), DType::UInt8);
      const Ints& axes = node.attribute<Ints>("axes");
      return where(cast(reduce(Op::ReduceMax, flags, axes), DType::Bool),
                   reduce(Op::ArgMax, flags, axes), g.copy(node, x));
    }
    case Op::MaxPool: {
      Node flags = node;
      flags.type.dtype = DType::Float32;
      return where(g.copy(flags, {cast(is_nan(x[0]), DType::Float32)}) > 0, kNaN, g.copy(node, x));
    }
    case Op::ReduceSum:
    case Op::CumSum: return sum_in_float64(node, x);
    case Op::TopK: return top_k_with_nan(node, x[0]);
    case Op::ScatterElements: return scatter_with_nan(node, x);
    case Op::Sin: return x[0].dtype() == DType::Float64 ? sin_in_float64(x[0]) : sin(x[0]);
    case Op::Cos: return x[0].dtype() == DType::Float64 ? cos_in_float64(x[0]) : cos(x[0]);
    case Op::Atan: return x[0].dtype() == DType::Float64 ? atan_in_float64(x[0]) : atan(x[0]);
    case Op::Where: return where_with_signed_zeros(x[0], x[1], x[2]);
    default: return std::nullopt;
  }
}

bool is_given(Value x) {
  return kind_of(x.node().op) == OpKind::View ? is_given(x.input(0)) : x.node().op == Op::Input;
}

std::optional<Value> correct_integer(const Node& node, const Values& x) {
  if (node.op == Op::ReduceSum) return exact_sum(x[0], node.attribute<Ints>("axes"));
  // Release 1.24 would drop a cast from a float that came before this one.
  if (node.op == Op::Cast && node.type.dtype == DType::Bool && !is_given(x[0])) return x[0] != 0;
  if (node.type.dtype != DType::Int64) return std::nullopt;
  // The int64 kernels misorder values from 2^31 to 2^32, and Mod loses digits.
  switch (node.op) {
    case Op::Max: return where(x[0] > x[1], x[0], x[1]);
    case Op::Min: return where(x[0] < x[1], x[0], x[1]);
    case Op::Relu: return where(x[0] > 0, x[0], 0);
    case Op::Mod: return x[0] - x[0] / x[1] * x[1];
    case Op::ReduceMax:
    case Op::ReduceMin: return extremum_by_index(node.op, x[0], node.attribute<Ints>("axes"));
    default: return std::nullopt;
  }
}

// Cast does not always overflow where rounding to the nearest even number does.
Value cast_to_float8(Value x, DType dtype) {
  const Value wide = cast(x, DType::Float32);
  const bool has_infinity = dtype == DType::Float8E5M2;
  const Value overflows = has_infinity ? abs(wide) >= 61440 : abs(wide) > 464;
  const Value factor = x.builder().constant(DType::Float32, has_infinity ? kInfinity : kNaN);
  return cast(wide * where(overflows, factor, 1), dtype);
}

// Works around the kernels that disagree with PyTorch.
std::optional<Value> correct(Builder& g, const Node& node, const Values& inputs) {
  if (inputs.empty()) return std::nullopt;
  if (node.op == Op::Cast && is_float8(node.type.dtype))
    return cast_to_float8(inputs[0], node.type.dtype);
  if (is_floating(inputs.back().dtype())) return correct_floating(g, node, inputs);
  return correct_integer(node, inputs);
}

// Every op has kernels for 32-bit and 64-bit types. This says which narrower ones it has too.
bool has_kernel(const Node& node, DType dtype) {
  if (info(dtype).bytes >= 4 || node.op == Op::Onnx) return true;
  if (is_float8(dtype)) return node.op == Op::Cast || node.op == Op::Reshape;
  switch (node.op) {
    case Op::ScatterElements: return node.find("reduction") == nullptr;
    case Op::Expand: return dtype != DType::BFloat16;
    case Op::ReduceMax:
    case Op::ArgMax: return dtype == DType::UInt8;
    case Op::Identity:
    case Op::Cast:
    case Op::Not:
    case Op::And:
    case Op::Or:
    case Op::Xor:
    case Op::Reshape:
    case Op::Transpose:
    case Op::Slice:
    case Op::Gather:
    case Op::GatherElements:
    case Op::Concat: return true;
    default: return false;
  }
}

// Runs an op in a wider type where its own has no kernel, and rounds the result back.
std::optional<Value> widen_types(Builder& g, const Node& node, const Values& inputs) {
  const size_t first = node.op == Op::Where ? 1 : 0;
  if (inputs.empty() || has_kernel(node, inputs[first].dtype())) return std::nullopt;
  const DType narrow = inputs[first].dtype();
  const DType wide = is_floating(narrow) ? DType::Float32 : DType::Int32;
  Values operands = inputs;
  for (size_t i = first; i < operands.size(); ++i) {
    if (operands[i].dtype() == narrow) operands[i] = cast(operands[i], wide);
  }
  Node widened = node;
  if (node.type.dtype == narrow && !is_predicate(node.op)) widened.type.dtype = wide;
  return cast(g.copy(widened, operands), node.type.dtype);
}

}  // namespace

Graph fit_kernels(const Graph& graph) { return rewrite(rewrite(graph, correct), widen_types); }

}  // namespace torch_ort::runtime::ort
