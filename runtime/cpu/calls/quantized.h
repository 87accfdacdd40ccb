#pragma once

// QuantizedMatMul, which only this executor has as a call. The codes are read where they are:
//
//   a few tokens               the codes are widened in registers, to floats or to twice the bits
//   more, if they may round    the tokens are rounded to int8, and multiplied in integers
//   more, otherwise            strips of the weight are widened on their way to the cache

#include "runtime/cpu/calls/array.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::cpu {

plan::LibraryOp quantized_product();
void multiply_quantized(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
