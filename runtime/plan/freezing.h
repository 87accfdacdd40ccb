#pragma once

// Takes the work on weights that do not change out of a graph, so that it can be done once:
//
// - A weight that is computed from others, as by a cast, is stored. One that is wider than what it
//   is computed from is not, since it would take longer to read.
// - A convolution's weight is put channels-last, and takes in the batch norm that follows.
// - Where a target has a panel width P, the weight of a product or of a convolution without groups
// is
//   packed instead. If a word of 32 bits holds W of its elements, it becomes
//   (outputs / P, taps..., inputs / W, P * W), filled up with zeros. A target that spares memory
//   packs only the smallest weights of a large model, but all that are bfloat16.
// - Neighbouring products of one input, such as query, key and value, become one.

#include <vector>

#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

struct Preparation {
  graph::Graph graph;          // with one output, and sizes that are numbers
  std::vector<size_t> inputs;  // which of the original graph's it takes
};

struct Frozen {
  graph::Graph graph;  // its inputs are the original ones, and then each preparation's output
  std::vector<Preparation> preparations;
};

// The inputs that freeze() would use, if all were steady.
std::vector<size_t> find_weights(const graph::Graph& graph, const Target& target);

// The prepared weights take about `most_bytes` at most.
Frozen freeze(const graph::Graph& graph, const Target& target, const std::vector<bool>& is_steady,
              int64_t most_bytes);

}  // namespace torch_ort::runtime::plan
