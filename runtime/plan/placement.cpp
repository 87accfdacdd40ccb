#include "runtime/plan/placement.h"

#include <algorithm>
#include <optional>

#include "runtime/graph/strided.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

Shape strides_in_order(const Shape& sizes, const Ints& order) {
  return permuted(contiguous_strides(permuted(sizes, order)), inverse_permutation(order));
}

class Placer {
 public:
  Placer(Graph& graph, const Overwrites& overwrites, const Target& target)
      : graph_(graph), overwrites_(overwrites), target_(target), claimed_(graph.nodes.size()) {}

  std::vector<Placement> place(const Donations& offered) && {
    std::vector<std::optional<ValueId>> donors(graph_.outputs.size());
    for (const auto& [input, output] : offered) donors[output] = graph_.inputs[input];
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      ValueId& output = graph_.outputs[i];
      if (numel(graph_[output].type) == 0 || claim(output, donors[i])) continue;
      graph_.nodes.push_back({Op::Identity, {output}, graph_[output].type});
      output = graph_.size() - 1;
      claimed_.emplace_back(contiguous_strides(shape_of(output)));
    }
    for (ValueId id = 0; id < graph_.size(); ++id) placements_.push_back(placement_of(id));
    for (const ValueId output : graph_.outputs) {
      ensure(numel(graph_[output].type) == 0 || is_row_major(output, placements_[output].strides),
             "an output is not dense");
    }
    return std::move(placements_);
  }

 private:
  const Shape& shape_of(ValueId id) const { return graph_[id].type.shape; }

  bool is_row_major(ValueId id, const Shape& strides) const {
    return are_same_strides(shape_of(id), strides, contiguous_strides(shape_of(id)));
  }

  // Follows an output back through the views that only reorder it and the writes in place, to the
  // value that can be written straight into its buffer.
  bool claim(ValueId id, std::optional<ValueId> donor) {
    Shape strides = contiguous_strides(shape_of(id));
    while (!claimed_[id]) {
      const Node& node = graph_[id];
      std::optional<Shape> earlier;
      if (node.op == Op::Transpose) {
        earlier = permuted(strides, inverse_permutation(node.attribute<Ints>("perm")));
      } else if (node.op == Op::Reshape) {
        earlier = reshaped_strides(shape_of(id), strides, shape_of(node.inputs[0]));
      } else if (overwrites_.writes.contains(id)) {
        earlier = strides;
      }
      if (!earlier) {
        if (kind_of(node.op) == OpKind::Leaf && (id != donor || !is_row_major(id, strides))) {
          return false;
        }
        claimed_[id] = std::move(strides);
        return true;
      }
      strides = std::move(*earlier);
      id = node.inputs[0];
    }
    return false;
  }

  Placement placement_of(ValueId id) const {
    const Node& node = graph_[id];
    if (const auto& strides = claimed_[id]) return {id, *strides};
    if (overwrites_.writes.contains(id)) return placements_[node.inputs[0]];
    if (kind_of(node.op) != OpKind::View || overwrites_.rescued.contains(id)) {
      return {id, strides_in_order(shape_of(id), preferred_order(node))};
    }
    auto view = view_of(node, shape_of(node.inputs[0]), placements_[node.inputs[0]]);
    return view ? std::move(*view) : Placement{id, contiguous_strides(shape_of(id))};
  }

  Ints order_of(ValueId id) const {
    return Layout{shape_of(id), placements_[id].strides}.memory_order();
  }

  bool is_broadcast(ValueId id) const {
    const Shape& strides = placements_[id].strides;
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] == 0 && graph_[id].type.shape[axis] != 1) return true;
    }
    return false;
  }

  bool is_channels_last(ValueId id) const {
    const Shape& shape = graph_[id].type.shape;
    const bool is_ambiguous =
        shape.size() < 4 || shape[1] == 1 || product({shape.begin() + 2, shape.end()}) == 1;
    return !is_ambiguous && placements_[id].strides[1] == 1;
  }

  Ints preferred_order(const Node& node) const {
    Ints order = axis_range(0, std::ssize(node.type.shape));
    const LibraryOp* call = target_.find(node.op);
    const auto layout = call != nullptr ? call->layout : LibraryOp::Layout::RowMajor;
    const bool may_insist = layout == LibraryOp::Layout::ChannelsLastInOwnTypes;
    const bool insists =
        layout == LibraryOp::Layout::ChannelsLast || (may_insist && target_.owns(node.type.dtype));
    if (insists || may_insist || layout == LibraryOp::Layout::ChannelsLastIfAnyOperandIs) {
      if (insists || std::ranges::any_of(node.inputs,
                                         [&](ValueId input) { return is_channels_last(input); })) {
        std::rotate(order.begin() + 1, order.begin() + 2, order.end());
      }
    } else if (node.op == Op::Concat || layout == LibraryOp::Layout::AsFirstOperand ||
               (node.op == Op::Extra && order.size() == 4)) {
      if (!is_broadcast(node.inputs[0])) return order_of(node.inputs[0]);
    } else if (kind_of(node.op) == OpKind::Elementwise) {
      for (const ValueId input : node.inputs) {
        if (graph_[input].type.shape == node.type.shape && !is_broadcast(input))
          return order_of(input);
      }
    }
    return order;
  }

  Graph& graph_;
  const Overwrites& overwrites_;
  const Target& target_;
  std::vector<std::optional<Shape>> claimed_;  // the strides that an output has imposed
  std::vector<Placement> placements_;
};

}  // namespace

std::vector<Placement> place_values(Graph& graph, const Overwrites& overwrites,
                                    const Donations& offered, const Target& target) {
  return Placer(graph, overwrites, target).place(offered);
}

}  // namespace torch_ort::runtime::plan
