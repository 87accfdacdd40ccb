#pragma once

// c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column]
//
// Each of the four is any group of strided axes, so this is every float32 product and convolution,
// and their gradients. `a` is read where it is, and `b` is copied into panels, a block at a time.
// The two change places if that is cheaper. A linear layer's weight thus needs no packed copy.

#include "runtime/cpu/calls/loops.h"
#include "runtime/cpu/kernels/workspace.h"

namespace torch_ort::runtime::cpu {

struct Contraction {
  const float* a;
  const float* b;
  float* c;
  Loops batch;
  Loops rows;
  Loops columns;
  Loops depth;
  // If `b` is in panels already, as plan/freezing.h says. Its strides are then not looked at.
  bool is_packed = false;
};

void contract(Contraction x);

// A matrix that is packed once for many products.
class Panels {
 public:
  // Its strides are `a`.
  Panels(const float* b, Loop depth, Loop columns);

  // c = a @ b, where `c` is dense.
  void multiply(const float* a, int64_t row_step, int64_t rows, float* c) const;

 private:
  int64_t depth_;
  int64_t columns_;
  Workspace memory_;
};

}  // namespace torch_ort::runtime::cpu
