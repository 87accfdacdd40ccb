#pragma once

#include <optional>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::plan {

// Who reads each value of a graph.
class Uses {
 public:
  explicit Uses(const graph::Graph& graph)
      : graph_(graph), users_(graph.size(), kNone), leaves_(graph.size()) {
    for (graph::ValueId id = 0; id < graph.size(); ++id) {
      for (const graph::ValueId input : graph[id].inputs) {
        users_[input] = users_[input] == kNone ? id : kSeveral;
      }
    }
    for (const graph::ValueId output : graph.outputs) {
      users_[output] = kSeveral;
      leaves_[behind_views(output)] = true;
    }
  }

  graph::ValueId behind_views(graph::ValueId id) const {
    return kind_of(graph_[id].op) == graph::OpKind::View ? behind_views(graph_[id].inputs[0]) : id;
  }

  // Whether it, or another view of the same elements, is an output.
  bool leaves_graph(graph::ValueId id) const { return leaves_[behind_views(id)]; }

  // The one node that takes it, as its first operand, if nothing else needs it.
  std::optional<graph::ValueId> sole_user(graph::ValueId id) const {
    const graph::ValueId user = users_[id];
    return user >= 0 && graph_[user].inputs[0] == id ? std::optional(user) : std::nullopt;
  }

  // The same, but it looks past reshapes, and past casts that lose nothing of the value.
  std::optional<graph::ValueId> sole_consumer(graph::ValueId id) const {
    const auto passes_on = [&](const graph::Node& node) {
      const graph::DType dtype = node.type.dtype;
      const bool is_exact = dtype == graph::DType::Float32 ? is_half(graph_[id].type.dtype)
                                                           : dtype == graph_[id].type.dtype;
      return node.op == graph::Op::Reshape || (node.op == graph::Op::Cast && is_exact);
    };
    std::optional<graph::ValueId> user = sole_user(id);
    while (user && passes_on(graph_[*user])) user = sole_user(*user);
    return user;
  }

 private:
  static constexpr graph::ValueId kNone = -1;
  static constexpr graph::ValueId kSeveral = -2;

  const graph::Graph& graph_;
  std::vector<graph::ValueId> users_;
  std::vector<bool> leaves_;
};

}  // namespace torch_ort::runtime::plan
