#pragma once

#include "backend/lazy/trace.h"

namespace torch_ort::backend {

// What the tape needs to know of a call, besides its words, to decide where a trace is cut. A
// replay has no call to look at, so a recording keeps these.
struct CallFacts {
  explicit CallFacts(const OpCall& call);

  const aten_ops::Operator* op;
  double work;              // a rough count of the multiply-adds that take as long
  bool has_new_checks;      // which no earlier op has made
  bool has_statistics;      // among its results, as a batch norm does
  bool is_differentiated;   // autograd keeps the call for a backward pass
  bool is_differentiating;  // the call is part of a backward pass
};

}  // namespace torch_ort::backend
