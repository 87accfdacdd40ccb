#pragma once

// Where a graph would gain from weights that were prepared beforehand (freezing.h).

#include <optional>
#include <set>
#include <vector>

#include "runtime/plan/target.h"
#include "runtime/plan/uses.h"

namespace torch_ort::runtime::plan {

inline bool is_convolution(const graph::Node& node) {
  return node.op == graph::Op::Conv || node.op == graph::Op::IntConv;
}

struct WeightSite {
  // One convolution, or products of one input. Each has a weight, and perhaps a bias.
  std::vector<graph::ValueId> layers;
  std::optional<graph::ValueId> norm;  // that a convolution takes in
  bool is_channels_last = false;
  int64_t panel_width = 0;
  std::set<graph::ValueId> inputs;  // that all of that is computed from
  int64_t bytes = 0;
};

std::vector<WeightSite> find_weight_sites(const graph::Graph& graph, const Uses& uses,
                                          const Target& target, const std::vector<bool>& is_steady);

}  // namespace torch_ort::runtime::plan
