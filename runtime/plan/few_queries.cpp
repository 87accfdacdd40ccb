#include "runtime/plan/few_queries.h"

#include "runtime/graph/attention.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/anchors.h"
#include "runtime/plan/splitting.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

constexpr int64_t kMostQueries = 4;

// A block reads a few features of all the values, so with few heads most of a GPU would be idle.
// A long cache is then cut into pieces.
constexpr int64_t kLongCache = 512;
constexpr int64_t kEnoughOutputs = 1 << 14;
constexpr int64_t kPieces = 16;

// A softmax's weighted sum along one axis, before its division.
struct Partial {
  Value peak;
  Value total;
  Value weighted;
};

// What to subtract before exp(). Where every key is masked, it makes all weights 0 and not NaN.
Value shift_for(Value peak) { return where(peak == -kInfinity, 0, peak); }

// The scores are expanded so that all three reductions have one domain, and so one kernel.
Partial weigh(Value scores, Value values, int64_t axis) {
  const Value spread = expand(scores, broadcast_shapes(scores.shape(), values.shape()));
  const Value peak = reduce(Op::ReduceMax, spread, {axis});
  const Value weights = exp(spread - shift_for(peak));
  return {peak, sum(weights, {axis}), sum(weights * values, {axis})};
}

Partial combine(const Partial& pieces, int64_t axis) {
  const Value peak = reduce(Op::ReduceMax, pieces.peak, {axis});
  const Value factors = exp(pieces.peak - shift_for(peak));
  return {peak, sum(factors * pieces.total, {axis}), sum(factors * pieces.weighted, {axis})};
}

Value in_pieces(Value x, int64_t axis, Number filling) {
  Shape shape = x.shape();
  shape[axis] = divide_up(x.size(axis), kPieces);
  const Value padded = lengthen(x, axis, shape[axis] * kPieces, filling);
  shape.insert(shape.begin() + axis, kPieces);
  return reshape(padded, shape);
}

constexpr std::string_view kOnePass = "one_pass";

bool fits_one_pass(const AttentionOperands& operands, const Target& target) {
  constexpr int64_t kMostFeatures = 32 * kFeaturesPerThread;
  constexpr int64_t kMostKeysForFewBlocks = 4096;
  constexpr int64_t kEnoughBlocks = 128;
  const Value query = operands.query;
  const auto features = steady(query.size(3));
  return query.dtype() != DType::Float64 && features && *features % kFeaturesPerThread == 0 &&
         *features <= kMostFeatures &&
         (!target.splits_reductions || guess(query.numel()) / *features >= kEnoughBlocks ||
          always_at_most(operands.key.size(2), kMostKeysForFewBlocks));
}

// What `x` repeats each head of, if it does.
std::optional<Value> unrepeated_heads(Value x) {
  if (x.node().op != Op::Reshape || x.input(0).node().op != Op::Expand) return std::nullopt;
  const Value repeated = x.input(0);
  if (repeated.rank() != 5) return std::nullopt;
  const Shape shape{x.size(0), repeated.size(1), x.size(2), x.size(3)};
  if (!always_equal(repeated.input(0).shape(), Shape{shape[0], shape[1], 1, shape[2], shape[3]}) ||
      !always_equal(repeated.size(1) * repeated.size(2), x.size(1))) {
    return std::nullopt;
  }
  return reshape(repeated.input(0), shape);
}

Value attend_in_one_pass(Node node, Values inputs) {
  const auto key = unrepeated_heads(inputs[1]);
  const auto value = unrepeated_heads(inputs[2]);
  if (key && value && always_equal(key->shape(), value->shape())) {
    inputs[1] = *key;
    inputs[2] = *value;
  }
  node.attributes.emplace_back(kOnePass, int64_t{1});
  return inputs[0].builder().copy(node, inputs);
}

}  // namespace

bool attends_in_one_pass(const Node& node) { return node.find(kOnePass) != nullptr; }

std::optional<Value> attend_to_few(const Node& node, const Values& inputs, const Target& target) {
  if (node.find("dropout") != nullptr || !always_at_most(inputs[0].size(2), kMostQueries)) {
    return std::nullopt;
  }
  const AttentionOperands operands = operands_of(node, inputs);
  if (target.generate_attention != nullptr && fits_one_pass(operands, target)) {
    return attend_in_one_pass(node, inputs);
  }
  const Value query = operands.query;
  // From here on, the axes are (batch, heads, queries, keys, features).
  const auto for_each_query = [&](Value x) {
    return unsqueeze(repeat_heads(widen(x), query.size(1)), 2);
  };
  const Value products =
      sum(unsqueeze(widen(computed_once(query)), 3) * for_each_query(operands.key), {4});
  const Shape plane(products.shape().begin(), products.shape().end() - 1);
  const Value scores = unsqueeze(computed_once(scores_of(operands, reshape(products, plane))), 4);
  const Value values = for_each_query(operands.value);

  const bool is_cut = target.splits_reductions && reaches(plane[3], kLongCache) &&
                      guess(query.numel()) < kEnoughOutputs;
  const Partial whole =
      is_cut ? combine(weigh(in_pieces(scores, 3, -kInfinity), in_pieces(values, 3, 0), 4), 3)
             : weigh(scores, values, 3);
  const Value output = where(whole.total == 0, 0, whole.weighted / whole.total);
  return cast(reshape(output, node.type.shape), node.type.dtype);
}

}  // namespace torch_ort::runtime::plan
