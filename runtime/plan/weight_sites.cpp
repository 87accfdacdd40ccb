#include "runtime/plan/weight_sites.h"

#include <algorithm>

#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/own_products.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// Merging costs a copy of the weights. Larger products fill a GPU by themselves, and those of fewer
// rows share a launch anyway.
constexpr int64_t kMostMergedBytes = 8 << 20;
constexpr int64_t kFewestMergedRows = 9;
// Less is not worth a second plan.
constexpr int64_t kFewestBytes = 64 << 10;

// With fewer, a product is a read of its weight. With more, float32 is as fast without a packed
// copy.
constexpr int64_t kFewestPackedRows = 5;
constexpr int64_t kMostPackedFloatRows = 64;

// The zero point of a convolution of integers belongs to its input.
std::span<const ValueId> weights_of(const Node& node) {
  return std::span(node.inputs).subspan(1, node.op == Op::IntConv ? 1 : node.inputs.size() - 1);
}

bool are_numbers(const Shape& sizes) { return std::ranges::all_of(sizes, &Dim::is_number); }

// Which values are cheap functions of steady inputs alone.
std::vector<bool> find_constants(const Graph& graph, const std::vector<bool>& is_steady) {
  std::vector<bool> is_constant(graph.size());
  for (size_t i = 0; i < graph.inputs.size(); ++i) is_constant[graph.inputs[i]] = is_steady[i];
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const OpKind kind = kind_of(node.op);
    const bool is_cheap = kind == OpKind::View || kind == OpKind::Reduction ||
                          (kind == OpKind::Elementwise && node.op != Op::Guard) ||
                          node.op == Op::Constant || node.op == Op::Concat;
    is_constant[id] =
        (is_cheap || is_constant[id]) && are_numbers(node.type.shape) &&
        std::ranges::all_of(node.sizes, are_numbers) &&
        std::ranges::all_of(node.inputs, [&](ValueId input) { return is_constant[input]; });
  }
  return is_constant;
}

class SiteFinder {
 public:
  SiteFinder(const Graph& graph, const Uses& uses, const Target& target,
             const std::vector<bool>& is_steady)
      : graph_(graph),
        uses_(uses),
        target_(target),
        is_constant_(find_constants(graph, is_steady)) {}

  std::vector<WeightSite> find() && {
    for (ValueId id = 0; id < graph_.size(); ++id) {
      const Op op = graph_[id].op;
      if (!is_library_call(op)) continue;
      const bool is_product =
          op == Op::MatMul || op == Op::Gemm || (op == Op::IntMatMul && target_.panel_width != 0);
      std::optional<WeightSite> site =
          is_product || is_convolution(graph_[id]) ? site_of(id) : std::nullopt;
      if (site && open_ && target_.merges_products && can_merge(*open_, *site)) {
        open_->layers.push_back(id);
        open_->inputs.merge(site->inputs);
        open_->bytes += site->bytes;
        continue;
      }
      close();
      open_ = std::move(site);
    }
    close();
    int64_t bytes = 0;
    for (const WeightSite& site : sites_) bytes += site.bytes;
    return bytes < kFewestBytes ? std::vector<WeightSite>() : std::move(sites_);
  }

 private:
  bool has_constant_weights(ValueId id) const {
    return std::ranges::all_of(weights_of(graph_[id]), [&](ValueId input) {
      return is_constant_[input] && !uses_.leaves_graph(input);
    });
  }

  void collect_inputs(ValueId id, std::set<ValueId>& seen, std::set<ValueId>& inputs) const {
    if (!seen.insert(id).second) return;
    if (graph_[id].op == Op::Input) inputs.insert(id);
    for (const ValueId input : graph_[id].inputs) collect_inputs(input, seen, inputs);
  }

  void add_weights_of(ValueId id, WeightSite& site) const {
    std::set<ValueId> seen;
    for (const ValueId weight : weights_of(graph_[id])) {
      collect_inputs(weight, seen, site.inputs);
    }
  }

  // A slice of a stack of weights reads only its own part.
  int64_t bytes_read_for(ValueId id, std::set<ValueId>& seen) const {
    const Node& node = graph_[id];
    if (!seen.insert(id).second) return 0;
    int64_t bytes = node.op == Op::Input ? byte_count(node.type) : 0;
    for (const ValueId input : node.inputs) bytes += bytes_read_for(input, seen);
    return node.op == Op::Slice ? std::min(bytes, byte_count(node.type)) : bytes;
  }

  std::optional<WeightSite> site_of(ValueId id) const {
    const Node& node = graph_[id];
    const TensorType& weight = graph_[node.inputs[1]].type;
    const bool has_plain_bias =
        weights_of(node).size() == 1 || graph_[node.inputs[2]].type.shape.size() == 1;
    if (!has_constant_weights(id) || !has_plain_bias) return std::nullopt;
    if (!is_convolution(node) && weight.shape.size() != 2) return std::nullopt;
    WeightSite site{.layers = {id}, .bytes = byte_count(weight)};
    add_weights_of(id, site);
    std::set<ValueId> seen;
    if (bytes_read_for(node.inputs[1], seen) < site.bytes) return std::nullopt;
    if (node.op == Op::Conv) refine_convolution(site);
    if (is_packed(id)) site.panel_width = target_.panel_width;
    return site;
  }

  bool is_packed(ValueId id) const {
    const Node& node = graph_[id];
    const TensorType& input = graph_[node.inputs[0]].type;
    const DType dtype = graph_[node.inputs[1]].type.dtype;
    const bool has_own_loop = dtype == DType::Float32 || dtype == DType::Int8 ||
                              (dtype == DType::BFloat16 && target_.allows_bfloat16 != nullptr);
    if (!has_own_loop || target_.find(node.op) == nullptr) return false;
    if (is_convolution(node)) {
      return !uses_.leaves_graph(id) && node.attribute<int64_t>("group") == 1 &&
             !pads_heavily(node, input.shape);
    }
    const int64_t rows = guess(product(std::span(input.shape).first(input.shape.size() - 1)));
    if (dtype == DType::Int8) return node.op == Op::IntMatMul;
    return rows >= kFewestPackedRows && guess(node.type.shape.back()) >= 16 &&
           (dtype != DType::Float32 || rows <= kMostPackedFloatRows);
  }

  void refine_convolution(WeightSite& site) const {
    const ValueId id = site.layers[0];
    const Node& node = graph_[id];
    const auto next = uses_.sole_consumer(id);
    if (next && graph_[*next].op == Op::BatchNormalization && has_constant_weights(*next) &&
        always_equal(graph_[*next].type.shape, node.type.shape)) {
      site.norm = next;
      add_weights_of(*next, site);
    }
    // A result that leaves the graph has its layout already, and cuDNN's grouped kernels gain none.
    if (uses_.leaves_graph(id) || node.attribute<int64_t>("group") != 1) return;
    site.is_channels_last = node.type.shape.size() == 4;
  }

  bool is_mergeable(const Node& product) const {
    const Shape& shape = product.type.shape;
    return !is_convolution(product) && shape.size() == 2 && guess(shape[0]) >= kFewestMergedRows &&
           guess(shape[1]) % 8 == 0 && !uses_.leaves_graph(id_of(product, graph_)) &&
           (product.op == Op::MatMul ||
            graph_[product.inputs[2]].type.shape == Shape{graph_[product.inputs[1]].type.shape[1]});
  }

  ValueId first_twin(ValueId id) {
    if (twins_.empty()) twins_ = find_twins(graph_);
    while (twins_[id] != id) id = twins_[id];
    return id;
  }

  bool can_merge(const WeightSite& first, const WeightSite& second) {
    const Node& a = graph_[first.layers[0]];
    const Node& b = graph_[second.layers[0]];
    return a.op == b.op && a.settings == b.settings && is_mergeable(a) && is_mergeable(b) &&
           first.bytes + second.bytes <= kMostMergedBytes &&
           first_twin(a.inputs[0]) == first_twin(b.inputs[0]);
  }

  // A weight with one channel or one tap has both layouts at once.
  bool needs_reordering(ValueId weight) const {
    const Shape& shape = graph_[weight].type.shape;
    const bool is_transposed = graph_[weight].op == Op::Transpose &&
                               graph_[weight].attribute<Ints>("perm") == Ints{0, 3, 1, 2};
    return !is_transposed && shape[1] != 1 && shape[2] * shape[3] != 1;
  }

  void close() {
    if (!open_) return;
    const ValueId weight = graph_[open_->layers[0]].inputs[1];
    if (open_->layers.size() > 1 || open_->norm || open_->panel_width != 0 ||
        graph_[uses_.behind_views(weight)].op != Op::Input ||
        (open_->is_channels_last && needs_reordering(weight))) {
      sites_.push_back(std::move(*open_));
    }
    open_.reset();
  }

  const Graph& graph_;
  const Uses& uses_;
  const Target& target_;
  std::vector<bool> is_constant_;
  std::vector<ValueId> twins_;
  std::optional<WeightSite> open_;  // of the latest library call, which the next may join
  std::vector<WeightSite> sites_;
};

}  // namespace

std::vector<WeightSite> find_weight_sites(const Graph& graph, const Uses& uses,
                                          const Target& target,
                                          const std::vector<bool>& is_steady) {
  return SiteFinder(graph, uses, target, is_steady).find();
}

}  // namespace torch_ort::runtime::plan
