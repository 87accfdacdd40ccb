#pragma once

// The loops of the fused kernel, each over one tile. The compiler vectorizes them.

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::ort {

struct TileOperands {
  graph::DType dtype;  // of the last one
  std::array<const void*, 3> data;
};

// `first` is the position of the tile in the whole tensor.
void compute_tile(graph::Op op, graph::DType dtype, const TileOperands& operands, int64_t first,
                  int64_t count, void* result);
void fill_tile(const void* element, int64_t bytes, int64_t count, void* result);

// A reduction of one row of float32, as far as it has come.
struct Partial {
  double value;
  int64_t position;
};

// Takes in the elements of a row from position `done` on.
void reduce_tile(graph::Op op, const float* x, int64_t done, int64_t count, Partial& partial);

}  // namespace torch_ort::runtime::ort
