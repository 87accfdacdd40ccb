#pragma once

// Finds the float32 statements of a body that one instruction can compute together.

#include <optional>
#include <vector>

#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/plan/body.h"

namespace torch_ort::runtime::cpu {

// A statement is named by its index in the body.
struct Activated {
  Activation activation;
  int argument;
  int reads;  // how often the formula reads that
  std::vector<int> parameters;
};

class Patterns {
 public:
  explicit Patterns(const plan::Body& body);

  // An operand, if it is computed by `op` and nothing else reads it.
  const plan::Statement* part_of(const plan::Statement& whole, size_t index,
                                 std::optional<graph::Op> op = {}) const;
  // The b of a / (1 + exp(-b)).
  std::optional<int> logistic(const plan::Statement& quotient) const;
  std::optional<Activated> activation(const plan::Statement& result) const;
  // The argument, if it is a sum that nothing else reads.
  const plan::Statement* sum_inside(const Activated& activated) const;

 private:
  const plan::Statement* computed(int statement, std::optional<graph::Op> op, int uses) const;
  // The other operand, if one of the two is this number.
  std::optional<int> beside(const plan::Statement* pair, double number) const;
  // The first operand, if the second is this number.
  std::optional<int> before(const plan::Statement* pair, double number) const;
  bool is_number(int statement, double number) const;
  std::optional<Activated> leaky_relu(const plan::Statement& choice) const;
  std::optional<Activated> clamp(const plan::Statement& least) const;
  std::optional<Activated> hard_swish(const plan::Statement& product) const;
  std::optional<Activated> silu(const plan::Statement& quotient) const;
  std::optional<Activated> gelu(const plan::Statement& product) const;

  const plan::Body& body_;
  std::vector<int> uses_;  // of each statement
};

}  // namespace torch_ort::runtime::cpu
