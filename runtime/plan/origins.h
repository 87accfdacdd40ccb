#pragma once

// Finds the ops of the program that a fused body computes, so that a profile can name them.
//
//   softmax(x * 0.5)  ->  one body, whose origins are {softmax, mul}

#include <vector>

#include "runtime/plan/body.h"

namespace torch_ort::runtime::plan {

struct Origins {
  struct Op {
    graph::OpIndex index;
    graph::Shape summed_products;  // the number of terms in each of the op's sums of products
  };

  std::vector<Op> ops;   // by a rough estimate of their cost, the greatest first
  bool is_copy = false;  // the body computes nothing, and only moves data
};

// The arguments are those of build_body(). `assembly` is the value that the body writes a piece of,
// if there is one.
Origins find_origins(const PlannedGraph& planned, int group, const std::vector<Write>& writes,
                     std::optional<graph::ValueId> assembly);

}  // namespace torch_ort::runtime::plan
