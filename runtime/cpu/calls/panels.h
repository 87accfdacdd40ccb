#pragma once

// A matrix that is packed once, for many small products on one thread.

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

class Panels {
 public:
  static int64_t width();
  static int64_t floats_for(int64_t depth, int64_t columns);

  // The memory stays the caller's.
  Panels(float* memory, int64_t depth, int64_t columns)
      : memory_(memory), depth_(depth), columns_(columns) {}

  // From all of `b`, or into the first rows.
  void fill(Matrix b) const { fill(b, depth_); }
  void fill(Matrix b, int64_t rows) const;

  // c = a @ this, or c += that. Both have floats, and the elements of a row of `c` are adjacent.
  struct Product {
    Matrix a;
    Matrix c;
    int64_t rows;
    bool adds = false;
    // Memory of the size of these panels that is needed next, and is far away.
    const float* upcoming = nullptr;
  };

  void multiply(const Product& x) const { multiply(x, depth_, {0, columns_}); }
  // With only the first rows of this, for only some columns of `c`. Those start with a panel.
  void multiply(const Product& x, int64_t depth, Range columns) const;

 private:
  float* memory_;
  int64_t depth_;
  int64_t columns_;
};

}  // namespace torch_ort::runtime::cpu
