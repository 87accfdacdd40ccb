#pragma once

// c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column]
//
// Each of the four is any group of strided axes, so this is every product and convolution,
// and their gradients. `a` is read where it is, and `b` is copied into panels, a block at a time.
// The two change places if that is cheaper. A linear layer's weight thus needs no packed copy.
//
// If `c` is int32, the operands are bytes, and those of `b` are signed. Otherwise the sums are
// float32. Two bfloat16 operands are multiplied as they are if the processor can, and other narrow
// types are widened by the copies.

#include "runtime/cpu/calls/loops.h"

namespace torch_ort::runtime::cpu {

struct Contraction {
  Elements a;
  Elements b;
  Elements c;
  Loops batch;
  Loops rows;
  Loops columns;
  Loops depth;
  // If `b` is in panels already, as plan/freezing.h says. Its strides are then not looked at.
  bool is_packed = false;
  uint8_t zero = 0;  // is taken from each element of `a`, if that is uint8

  Arithmetic arithmetic() const;
};

void contract(Contraction x);

}  // namespace torch_ort::runtime::cpu
