#pragma once

// Where in the user's program an op was called. A plan may serve calls from many lines, so the
// sites are not part of it: a front end hands them over with each run.

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::backend {

struct OpSite {
  // Adds the shape of an operand, unless there are enough to tell the call from others.
  void add_shape(graph::Shape shape) {
    constexpr size_t kMostShapes = 3;
    if (shapes.size() < kMostShapes) shapes.push_back(std::move(shape));
  }

  std::string line;          // "file:number", or empty if it is not known
  bool is_backward = false;  // `line` is then that of the forward op, if that is known
  std::vector<graph::Shape> shapes;
};

struct RunSites {
  std::span<const OpSite> ops;       // by their positions in Lowered::ops; some may be missing
  std::span<const int64_t> symbols;  // the values of the symbols in their shapes
  bool is_backward = false;          // of all its ops, whatever their sites say
  // The last op that wrote an output. A graph has no node for an op that only copies. May be null.
  std::function<graph::OpIndex(size_t output)> writer_of;
};

// The innermost line of this thread's Python stack that is not PyTorch's or ours. This calls into
// Python, so hold no lock.
std::string find_user_line();

// Whether this thread is running a node of autograd's graph.
bool is_in_backward();

// The site of an op that this thread is calling now, with `user_line` on top of its Python stack.
// It remembers the lines of forward ops, for the sake of their backward ops.
OpSite site_of_call(std::string user_line);

}  // namespace torch_ort::backend
