#include "runtime/plan/freezing.h"

#include <algorithm>
#include <map>

#include "runtime/graph/batch_norm.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/plan/own_products.h"
#include "runtime/plan/splitting.h"
#include "runtime/plan/weight_sites.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

size_t index_of_input(const Graph& graph, ValueId id) {
  return std::ranges::find(graph.inputs, id) - graph.inputs.begin();
}

// From (taps..., inputs, outputs).
Value packed(Value weight, int64_t width) {
  const int64_t per_word = 4 / info(weight.dtype()).bytes;
  const Dim words = divide_up(weight.size(-2), per_word);
  Shape shape{divide_up(weight.size(-1), width)};
  shape.insert(shape.end(), weight.shape().begin(), weight.shape().end() - 2);
  shape.insert(shape.end(), {words, width * per_word});
  const Value padded = lengthen(weight, weight.rank() - 2, words * per_word, 0);
  return weight.builder().add(Op::Panels, {padded}, {weight.dtype(), shape});
}

Value packed_filters(Value weight, int64_t width) {
  Ints order = axis_range(2, weight.rank());
  order.insert(order.end(), {1, 0});
  return packed(transpose(weight, order), width);
}

// A preparation under construction, which copies what it needs from the original graph.
class Draft {
 public:
  explicit Draft(const Graph& original) : original_(original) {}

  Value copy_of(ValueId id) {
    if (const auto known = copies_.find(id); known != copies_.end()) return known->second;
    const Node& node = original_[id];
    if (node.op == Op::Input) inputs_.push_back(index_of_input(original_, id));
    Values operands;
    for (const ValueId input : node.inputs) operands.push_back(copy_of(input));
    const Value copy = node.op == Op::Input ? g_.input(node.type) : g_.copy(node, operands);
    return copies_.emplace(id, copy).first->second;
  }

  Value operand(ValueId id, size_t index) { return copy_of(original_[id].inputs[index]); }

  Preparation finish(Value result) && {
    g_.output(result);
    return {std::move(g_).finish(), std::move(inputs_)};
  }

 private:
  const Graph& original_;
  Builder g_;
  std::map<ValueId, Value> copies_;
  std::vector<size_t> inputs_;
};

class Freezer {
 public:
  Freezer(const Graph& graph, const std::vector<WeightSite>& sites) : graph_(graph) {
    for (const WeightSite& site : sites) {
      for (const ValueId layer : site.layers) sites_[layer] = &site;
      if (site.norm) sites_[*site.norm] = &site;
    }
  }

  Frozen freeze() && {
    Graph rest = rewrite(graph_, [&](Builder& /*g*/, const Node& node, const Values& inputs) {
      const auto site = sites_.find(id_of(node, graph_));
      if (site == sites_.end()) return std::optional<Value>();
      if (node.op == Op::BatchNormalization)
        return std::optional(normalized(*site->second, inputs[0]));
      return std::optional(is_convolution(node) ? convolution(*site->second, inputs)
                                                : product(*site->second, node, inputs));
    });
    return {std::move(rest), std::move(preparations_)};
  }

 private:
  // A new input of `g`, which holds what `make` computes.
  template <class Make>
  Value prepared(Builder& g, const Make& make) {
    Draft draft(graph_);
    const Value result = make(draft);
    const Value input = g.input(result.type());
    preparations_.push_back(std::move(draft).finish(result));
    return input;
  }

  ChannelAffine affine(Draft& draft, ValueId norm, std::optional<Value> bias = {}) const {
    const auto operand = [&](size_t index) { return draft.operand(norm, index); };
    return channel_affine({operand(1), operand(2), operand(3), operand(4)},
                          graph_[norm].attribute<double>("epsilon"), bias);
  }

  // A scaled weight could leave the range of a half type, and would be rounded a second time.
  bool folds_norm(const WeightSite& site) const {
    return site.norm && !is_half(graph_[graph_[site.layers[0]].inputs[1]].type.dtype);
  }

  // What is left of the norm that follows a convolution.
  Value normalized(const WeightSite& site, Value x) {
    if (folds_norm(site)) return x;
    const ValueId norm = site.norm.value();
    const Value scale =
        prepared(x.builder(), [&](Draft& draft) { return affine(draft, norm).scale; });
    const Value shift =
        prepared(x.builder(), [&](Draft& draft) { return affine(draft, norm).shift; });
    return x * along_axis(scale, 1, x.rank()) + along_axis(shift, 1, x.rank());
  }

  Value convolution(const WeightSite& site, const Values& inputs) {
    Builder& g = inputs[0].builder();
    const ValueId id = site.layers[0];
    const Ints order = site.is_channels_last ? Ints{0, 2, 3, 1} : axis_range(0, inputs[1].rank());
    const Value weight = prepared(g, [&](Draft& draft) {
      Value w = draft.operand(id, 1);
      if (folds_norm(site)) w = w * along_axis(affine(draft, site.norm.value()).scale, 0, w.rank());
      if (site.panel_width != 0) return packed_filters(w, site.panel_width);
      return transpose(w, order);
    });
    Values operands = inputs;
    operands[1] = site.panel_width != 0 ? weight : transpose(weight, inverse_permutation(order));
    if (!folds_norm(site)) return g.copy(graph_[id], operands);
    const Value bias = prepared(g, [&, norm = site.norm.value()](Draft& draft) {
      if (inputs.size() == 2) return affine(draft, norm).shift;
      return affine(draft, norm, draft.operand(id, 2)).shift;
    });
    return g.copy(graph_[id], {operands[0], operands[1], bias});
  }

  // The weights are stored as nn.Linear has them.
  Value merged_product(const WeightSite& site, const Values& inputs) {
    Builder& g = inputs[0].builder();
    const auto joined = [&](size_t operand) {
      return prepared(g, [&](Draft& draft) {
        Values parts;
        for (const ValueId layer : site.layers) {
          const Value part = draft.operand(layer, operand);
          parts.push_back(swap_axes(part, 0, part.rank() - 1));
        }
        return concat(parts, 0);
      });
    };
    Node merged = graph_[site.layers[0]];
    Values operands{inputs[0], swap_axes(joined(1), 0, 1)};
    if (merged.op == Op::Gemm) operands.push_back(joined(2));
    merged.type.shape.back() = operands[1].size(1);
    return g.copy(merged, operands);
  }

  Value packed_product(const WeightSite& site, Node node, Values inputs) {
    Builder& g = inputs[0].builder();
    inputs[1] = prepared(g, [&](Draft& draft) {
      return packed(draft.operand(site.layers[0], 1), site.panel_width);
    });
    node.attributes.emplace_back(kPacked, int64_t{1});
    return g.copy(node, inputs);
  }

  Value product(const WeightSite& site, const Node& node, const Values& inputs) {
    if (site.panel_width != 0) return packed_product(site, node, inputs);
    if (id_of(node, graph_) == site.layers[0]) {
      merged_ = merged_product(site, inputs);
      next_column_ = 0;
    }
    const Dim first = std::exchange(next_column_, next_column_ + inputs[1].size(1));
    return narrow(merged_.value(), std::ssize(node.type.shape) - 1, first, inputs[1].size(1));
  }

  const Graph& graph_;
  std::map<ValueId, const WeightSite*> sites_;
  std::vector<Preparation> preparations_;
  std::optional<Value> merged_;  // the result of the latest site of products
  Dim next_column_;
};

// A weight that is not computed is copied only for its layout, and for the norm that it takes in.
// Each such copy saves about as much time, so the small ones save the most for their memory.
// These copies get a quarter of the weights' bytes, or kLeastRoom if that is more. bfloat16 is
// exempt, since such a weight and its copy take no more than float32 would.
void limit_repacking(const Graph& graph, std::vector<WeightSite>& sites) {
  constexpr int64_t kLeastRoom = 16 << 20;
  const auto repacked_bytes = [&](const WeightSite& site) {
    ValueId weight = graph[site.layers[0]].inputs[1];
    while (kind_of(graph[weight].op) == OpKind::View) weight = graph[weight].inputs[0];
    const Node& stored = graph[weight];
    return stored.op == Op::Input && stored.type.dtype != DType::BFloat16 ? site.bytes : 0;
  };
  int64_t total = 0;
  for (const WeightSite& site : sites) total += repacked_bytes(site);
  int64_t room = std::max(kLeastRoom, total / 4);
  std::ranges::stable_sort(sites, {}, repacked_bytes);
  std::erase_if(sites, [&](const WeightSite& site) { return (room -= repacked_bytes(site)) < 0; });
}

}  // namespace

std::vector<size_t> find_weights(const Graph& given, const Target& target) {
  const Graph graph = narrow_products(given, target);
  std::vector<size_t> weights;
  std::set<ValueId> inputs;
  const std::vector<bool> all(graph.inputs.size(), true);
  for (WeightSite& site : find_weight_sites(graph, Uses(graph), target, all))
    inputs.merge(site.inputs);
  for (const ValueId input : inputs) weights.push_back(index_of_input(graph, input));
  return weights;
}

Frozen freeze(const Graph& given, const Target& target, const std::vector<bool>& is_steady,
              int64_t most_bytes) {
  const Graph graph = narrow_products(given, target);
  std::vector<WeightSite> sites = find_weight_sites(graph, Uses(graph), target, is_steady);
  if (target.spares_memory) limit_repacking(graph, sites);
  std::erase_if(sites, [&](const WeightSite& site) { return (most_bytes -= site.bytes) < 0; });
  return Freezer(graph, sites).freeze();
}

}  // namespace torch_ort::runtime::plan
