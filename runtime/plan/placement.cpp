#include "runtime/plan/placement.h"

#include <algorithm>
#include <optional>

#include "runtime/graph/strided.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// The strides that show the same memory in another shape, if there are any.
std::optional<Ints> reshaped_strides(const Ints& sizes, const Ints& strides, const Ints& target) {
  Ints result(target.size(), 1);
  int64_t next = std::ssize(sizes) - 1;  // the innermost source axis that is not used up
  int64_t run = 1;                       // the elements left in the current evenly spaced run
  int64_t stride = 1;
  for (int64_t axis = std::ssize(target) - 1; axis >= 0; --axis) {
    while (run % target[axis] != 0) {
      if (sizes[next] != 1) {
        if (run == 1) stride = strides[next];
        if (strides[next] != stride * run) return std::nullopt;
        run *= sizes[next];
      }
      --next;
    }
    result[axis] = stride;
    stride *= target[axis];
    run /= target[axis];
  }
  return result;
}

Ints strides_in_order(const Ints& sizes, const Ints& order) {
  return permuted(contiguous_strides(permuted(sizes, order)), inverse_permutation(order));
}

class Placer {
 public:
  Placer(Graph& graph, const Target& target)
      : graph_(graph), target_(target), claimed_(graph.nodes.size()) {}

  std::vector<Placement> place() && {
    for (ValueId& output : graph_.outputs) {
      if (element_count(graph_[output].type) == 0 || claim(output)) continue;
      graph_.nodes.push_back({Op::Identity, {output}, graph_[output].type});
      output = graph_.size() - 1;
      claimed_.emplace_back(contiguous_strides(sizes_of(graph_[output])));
    }
    for (ValueId id = 0; id < graph_.size(); ++id) placements_.push_back(placement_of(id));
    return std::move(placements_);
  }

 private:
  // Follows an output back through the views that only reorder it, to the value that can be
  // written straight into its buffer.
  bool claim(ValueId id) {
    Ints strides = contiguous_strides(sizes_of(graph_[id]));
    while (!claimed_[id]) {
      const Node& node = graph_[id];
      std::optional<Ints> earlier;
      if (node.op == Op::Transpose) {
        earlier = permuted(strides, inverse_permutation(node.attribute<Ints>("perm")));
      } else if (node.op == Op::Reshape) {
        earlier = reshaped_strides(sizes_of(node), strides, sizes_of(graph_[node.inputs[0]]));
      }
      if (!earlier) {
        if (kind_of(node.op) == OpKind::Leaf) return false;
        if (node.op == Op::StridedWrite && strides != contiguous_strides(sizes_of(node)))
          return false;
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
    if (kind_of(node.op) != OpKind::View) {
      return {id, strides_in_order(sizes_of(node), preferred_order(node))};
    }
    const Placement& input = placements_[node.inputs[0]];
    const Ints input_sizes = sizes_of(graph_[node.inputs[0]]);
    if (node.op != Op::Reshape) {
      Placement view = view_of(node, input_sizes, input.strides);
      return {input.buffer, std::move(view.strides), input.offset + view.offset};
    }
    if (element_count(node.type) != 0) {
      if (auto strides = reshaped_strides(input_sizes, input.strides, sizes_of(node))) {
        return {input.buffer, std::move(*strides), input.offset};
      }
    }
    return {id, contiguous_strides(sizes_of(node))};
  }

  Ints order_of(ValueId id) const {
    return Layout{sizes_of(graph_[id]), placements_[id].strides}.memory_order();
  }

  bool is_broadcast(ValueId id) const {
    const Ints& strides = placements_[id].strides;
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
    if (layout == LibraryOp::Layout::ChannelsLastIfAnyOperandIs) {
      if (std::any_of(node.inputs.begin(), node.inputs.end(),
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
  const Target& target_;
  std::vector<std::optional<Ints>> claimed_;  // the strides that an output has imposed
  std::vector<Placement> placements_;
};

}  // namespace

std::vector<Placement> place_values(Graph& graph, const Target& target) {
  return Placer(graph, target).place();
}

Ints broadcast_strides(const Ints& sizes, const Ints& strides, size_t rank) {
  Ints result(rank - sizes.size(), 0);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    result.push_back(sizes[axis] == 1 ? 0 : strides[axis]);
  }
  return result;
}

Placement view_of(const Node& view, const Ints& sizes, const Ints& strides) {
  if (view.op == Op::Transpose) return {.strides = permuted(strides, view.attribute<Ints>("perm"))};
  if (view.op == Op::Expand) {
    return {.strides = broadcast_strides(sizes, strides, view.type.shape.size())};
  }
  Placement slice{.strides = strides};
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    slice.offset += view.sizes[0][axis].number() * strides[axis];
    slice.strides[axis] *= view.sizes[1][axis].number();
  }
  return slice;
}

}  // namespace torch_ort::runtime::plan
