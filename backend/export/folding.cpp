#include "backend/export/folding.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <set>

#include "runtime/aten/memory.h"
#include "runtime/aten/types.h"
#include "runtime/cpu/executor.h"
#include "runtime/graph/batch_norm.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::backend {
namespace {

using namespace graph;
using Training = ModelInput::Training;

constexpr int64_t kSmall = 1 << 16;       // bytes that a result may add to the file
constexpr int64_t kMostCopied = 1 << 28;  // bytes of memory for all new weights; the old ones stay

bool has_fixed_sizes(const Node& node) {
  const auto is_fixed = [](const Shape& sizes) {
    return std::ranges::all_of(sizes, &Dim::is_number);
  };
  return is_fixed(node.type.shape) && std::ranges::all_of(node.sizes, is_fixed);
}

// These take no memory until they are written.
std::optional<at::Tensor> as_view(const Node& node, at::Tensor x) {
  const Ints shape = to_ints(node.type.shape);
  if (node.op == Op::Transpose) return x.permute(node.attribute<Ints>("perm"));
  if (node.op == Op::Reshape && x.is_contiguous()) return x.view(shape);
  if (node.op != Op::Slice) return std::nullopt;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    const int64_t start = node.sizes[0][axis].number();
    const int64_t step = node.sizes[1][axis].number();
    x = x.slice(axis, start, start + shape[axis] * step, step);
  }
  return x;
}

// The vector sine and cosine of float32 can miss 1 at a multiple of pi, as at a window's end.
Value accurate_copy(Builder& g, const Node& node, const Values& operands) {
  if (node.op != Op::Sin && node.op != Op::Cos) return g.copy(node, operands);
  const Value x = cast(operands[0], DType::Float64);
  return cast(node.op == Op::Sin ? sin(x) : cos(x), node.type.dtype);
}

class Folder {
 public:
  Folder(const Graph& graph, std::vector<ModelInput>& inputs)
      : graph_(graph), inputs_(inputs), uses_(graph.size()) {
    for (const ValueId output : graph.outputs) ++uses_[output];
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) ++uses_[input];
    }
    // A rewrite makes the inputs first.
    for (size_t i = 0; i < inputs.size(); ++i) indices_[static_cast<ValueId>(i)] = i;
  }

  Graph fold() && {
    return rewrite(graph_, [&](Builder& g, const Node& node, const Values& operands) {
      const bool is_norm = node.op == Op::BatchNormalization;
      const auto folded = is_norm ? fold_into_convolution(node, operands) : std::nullopt;
      return folded ? folded : fold_node(g, node, operands);
    });
  }

 private:
  // Null unless the value is a foldable weight.
  const ModelInput* weight_of(Value x) const {
    const auto found = indices_.find(x.id());
    const ModelInput* input = found == indices_.end() ? nullptr : &inputs_[found->second];
    return input != nullptr && input->is_foldable() ? input : nullptr;
  }

  bool is_known(Value x) const { return x.node().op == Op::Constant || weight_of(x) != nullptr; }

  Training training_of(Value x) const {
    const ModelInput* weight = weight_of(x);
    return weight != nullptr ? weight->training : Training::None;
  }

  std::optional<Value> fold_node(Builder& g, const Node& node, const Values& operands) {
    if (node.op == Op::Onnx || node.op == Op::Extra || node.op == Op::Constant ||
        !has_fixed_sizes(node) || numel(node.type) == 0 ||
        !std::ranges::all_of(operands, [&](Value x) { return is_known(x); })) {
      return std::nullopt;
    }
    std::set<Training> kinds{Training::None};
    int64_t read = 0;
    int64_t freed = 0;  // a weight that has other uses, as a tied one has, would be stored twice
    for (size_t i = 0; i < operands.size(); ++i) {
      const int64_t own_uses = std::ranges::count(node.inputs, node.inputs[i]);
      kinds.insert(training_of(operands[i]));
      read += byte_count(operands[i].type());
      if (uses_[node.inputs[i]] == own_uses) freed += byte_count(operands[i].type()) / own_uses;
    }
    if (kinds.size() > 2)
      return std::nullopt;  // training the result would train a frozen parameter
    if (byte_count(node.type) > std::max(freed, kSmall) && node.op != Op::Slice)
      return std::nullopt;

    const ModelInput* first = operands.empty() ? nullptr : weight_of(operands[0]);
    std::optional<at::Tensor> result =
        first != nullptr ? as_view(node, first->weight) : std::nullopt;
    if (!result && read <= std::max(room_ / 4, kSmall)) {
      result = evaluate(operands,
                        [&](Builder& own, const Values& x) { return accurate_copy(own, node, x); });
    }
    if (!result) return std::nullopt;
    for (const ValueId input : node.inputs) --uses_[input];
    return store(g, operands, node.type, *result, *kinds.rbegin());
  }

  std::optional<Value> fold_into_convolution(const Node& norm, const Values& x) {
    const Value convolution = x[0];
    const Node& node = convolution.node();
    if (node.op != Op::Conv || uses_[norm.inputs[0]] > 1) return std::nullopt;
    // The norm's gain, shift, mean and variance, the filters, and perhaps their bias.
    Values operands(x.begin() + 1, x.end());
    for (size_t i = 1; i < node.inputs.size(); ++i) operands.push_back(convolution.input(i));
    const Value filters = operands[4];
    const auto is_learned = [&](Value each) { return training_of(each) == Training::Learned; };
    if (!std::ranges::all_of(operands, [&](Value each) { return is_known(each); }) ||
        byte_count(filters.type()) > room_ || (is_learned(operands[0]) && !is_learned(filters))) {
      return std::nullopt;
    }
    const auto affine = [&](Values y) {
      for (Value& each : y) each = cast(each, DType::Float64);
      return channel_affine({y[0], y[1], y[2], y[3]}, norm.attribute<double>("epsilon"),
                            y.size() > 5 ? std::optional(y[5]) : std::nullopt);
    };
    const DType dtype = filters.dtype();
    const auto weight = evaluate(operands, [&](Builder&, const Values& y) {
      return cast(cast(y[4], DType::Float64) * along_axis(affine(y).scale, 0, y[4].rank()), dtype);
    });
    const auto shift =
        evaluate(operands, [&](Builder&, const Values& y) { return cast(affine(y).shift, dtype); });
    const auto kind = [](bool learned) { return learned ? Training::Learned : Training::None; };
    const bool learns_shift =
        is_learned(operands[1]) || (operands.size() > 5 && is_learned(operands[5]));
    Builder& g = filters.builder();
    return g.copy(node,
                  {convolution.input(0),
                   store(g, {filters}, filters.type(), weight.value(), kind(is_learned(filters))),
                   store(g, {operands[1]}, operands[1].type(), shift.value(), kind(learns_shift))});
  }

  // A number becomes a Constant, which the fixes for ONNX Runtime can look at.
  Value store(Builder& g, const Values& sources, const TensorType& type, const at::Tensor& tensor,
              Training training) {
    if (type.shape.empty() && training == Training::None) {
      const at::Scalar item = tensor.item();
      return g.constant(type.dtype,
                        item.isFloatingPoint() ? Number(item.toDouble()) : item.toLong());
    }
    const auto named =
        std::ranges::find_if(sources, [&](Value x) { return weight_of(x) != nullptr; });
    const std::string stem = named == sources.end() ? "constant" : weight_of(*named)->name;
    const Value value = g.input(type);
    indices_[value.id()] = inputs_.size();
    inputs_.push_back({stem, tensor, training});
    return value;
  }

  // Runs `compute` on the cpu executor. It gives nothing if a check fails, so that the model does.
  template <class Compute>
  std::optional<at::Tensor> evaluate(const Values& operands, const Compute& compute) {
    Builder g;
    for (const Check& check : graph_.checks) g.add_check(check);
    Values own;
    std::vector<at::Tensor> tensors;
    std::vector<void*> addresses;
    for (const Value x : operands) {
      const ModelInput* weight = weight_of(x);
      own.push_back(weight != nullptr ? g.input(x.type()) : g.copy(x.node(), {}));
      if (weight == nullptr) continue;
      tensors.push_back(weight->weight.cpu().resolve_neg().contiguous());
      addresses.push_back(tensors.back().data_ptr());
    }
    const Value computed = compute(g, own);
    const at::Tensor result =
        at::empty(to_ints(computed.shape()), runtime::scalar_type(computed.dtype()));
    g.output(computed);
    void* const output = result.data_ptr();
    std::vector<int32_t> status(graph_.checks.size());
    executor_->compile(std::move(g).finish(), {})
        ->run({.inputs = addresses, .outputs = {&output, 1}, .status = status.data()});
    if (std::ranges::count(status, 0) != std::ssize(status)) return std::nullopt;
    room_ -= static_cast<int64_t>(result.nbytes());
    return result;
  }

  const Graph& graph_;
  std::vector<ModelInput>& inputs_;
  Ints uses_;                          // by the nodes of `graph_` that have not been folded
  std::map<ValueId, size_t> indices_;  // in `inputs_`, of the Input nodes of the new graph
  int64_t room_ = kMostCopied;
  std::unique_ptr<runtime::Executor> executor_ = runtime::cpu::make_executor({});
};

}  // namespace

Graph fold_constants(const Graph& graph, std::vector<ModelInput>& inputs) {
  const runtime::PlainDispatch plain;
  return Folder(graph, inputs).fold();
}

std::vector<bool> find_constants(const Graph& graph, const std::vector<ModelInput>& inputs) {
  std::vector<bool> is_constant(graph.size());
  auto input = inputs.begin();
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    is_constant[id] =
        node.op == Op::Input
            ? input++->is_foldable()
            : node.op != Op::Scalar && node.op != Op::Onnx && has_fixed_sizes(node) &&
                  std::ranges::all_of(node.inputs, [&](ValueId x) { return is_constant[x]; });
  }
  return is_constant;
}

}  // namespace torch_ort::backend
