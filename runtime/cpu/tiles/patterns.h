#pragma once

// Finds the float32 statements of a body that one instruction can compute together.

#include <optional>
#include <utility>
#include <vector>

#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/plan/body.h"

namespace torch_ort::runtime::cpu {

// A statement is named by its index in the body.
class Patterns {
 public:
  explicit Patterns(const plan::Body& body);

  // An operand, if it is computed by `op` and nothing else reads it.
  const plan::Statement* part_of(const plan::Statement& whole, size_t index,
                                 std::optional<graph::Op> op = {}) const;
  // The b of a / (1 + exp(-b)).
  std::optional<int> logistic(const plan::Statement& quotient) const;
  // The activation that has this result, and its argument.
  std::optional<std::pair<Activation, int>> activation(const plan::Statement& result) const;
  // The statement, if it is a sum that is read as often as one activation reads its argument.
  const plan::Statement* sum_read_twice(int statement) const;

 private:
  const plan::Statement* computed(int statement, std::optional<graph::Op> op, int uses) const;
  // The other operand, if one of the two is this number.
  std::optional<int> beside(const plan::Statement* pair, double number) const;
  std::optional<int> gelu(const plan::Statement& product) const;

  const plan::Body& body_;
  std::vector<int> uses_;  // of each statement
};

}  // namespace torch_ort::runtime::cpu
