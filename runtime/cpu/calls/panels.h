#pragma once

// A matrix that is packed once, for many small products on one thread.

#include "runtime/cpu/calls/array.h"
#include "runtime/cpu/calls/loops.h"

namespace torch_ort::runtime::cpu {

struct Matrix {
  Elements data;
  int64_t row_step;
  int64_t column_step = 1;

  Matrix transposed() const { return {data, column_step, row_step}; }
  Matrix from_row(int64_t row) const { return {data + row * row_step, row_step, column_step}; }
};

void copy_matrix(Matrix from, Matrix to, int64_t rows, int64_t columns);

// Copies some columns of a matrix into panels that are `panel_step` apart, over some words of its
// depth. The matrix has the strides `b`.
struct Unpacked {
  Elements data;
  const Loops& depth;
  const Loops& columns;
};
void fill_panels(const Unpacked& from, Range words, Range columns, Arithmetic arithmetic,
                 float* panels, int64_t panel_step);

// The arithmetic for operands of these types, if the sums are floats.
Arithmetic float_arithmetic(graph::DType a, graph::DType b);

// A Panels node.
void pack_weight(const graph::Node& node, Arrays arrays);

class Panels {
 public:
  static int64_t width();
  static int64_t floats_for(int64_t depth, int64_t columns);

  // The memory stays the caller's.
  Panels(float* memory, int64_t depth, int64_t columns, Arithmetic arithmetic = Arithmetic::Floats)
      : memory_(memory), depth_(depth), columns_(columns), arithmetic_(arithmetic) {}

  // From all of `b`, or into the first rows.
  void fill(Matrix b) const { fill(b, depth_); }
  void fill(Matrix b, int64_t rows) const;

  // c = factor * a @ this, or c += that. `c` has floats, and the elements of its rows are adjacent.
  // `a` has floats too, unless it is to be rounded to pairs.
  struct Product {
    Matrix a;
    Matrix c;
    int64_t rows;
    bool adds = false;
    // Memory of the size of these panels that is needed next, and is far away.
    const float* upcoming = nullptr;
    float factor = 1;
  };

  void multiply(const Product& x) const { multiply(x, depth_, {0, columns_}); }
  // With only the first rows of this, for only some columns of `c`. Those start with a panel.
  void multiply(const Product& x, int64_t depth, Range columns) const;

 private:
  float* memory_;
  int64_t depth_;
  int64_t columns_;
  Arithmetic arithmetic_;
  int64_t words_ = divide_up(depth_, per_word(arithmetic_));
};

}  // namespace torch_ort::runtime::cpu
