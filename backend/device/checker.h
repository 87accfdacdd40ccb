#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/lazy/tape.h"

namespace torch_ort::backend {

// TORCH_ORT_CHECK. PyTorch computes each op of a trace as it is recorded, on copies of the
// storages. The op is compared when run alone on those inputs, which finds a wrong rule, and the
// graph's outputs are compared in the end, which finds a wrong fusion. It warns of a trace's first
// difference.
class Checker final : public TapeObserver {
 public:
  explicit Checker(Engine& engine) : engine_(engine), single_ops_(engine, nullptr) {}

  void check_op(const OpCall& call) override;
  void check_graph() override;
  void forget() override;

 private:
  struct Shadow {
    c10::intrusive_ptr<LazyStorage> storage;
    c10::Storage copy;
    at::ScalarType dtype;
    std::string_view last_writer;
  };

  Shadow& shadow_of(const at::Tensor& tensor);
  at::Tensor reference(const at::Tensor& tensor);
  std::vector<at::Tensor> run_alone(const OpCall& call);
  bool run_in_pytorch(const OpCall& call);
  void report(const std::string& what, const at::Tensor& actual, const at::Tensor& expected);

  Engine& engine_;
  Tape single_ops_;
  std::map<const LazyStorage*, size_t> indices_;
  std::vector<Shadow> shadows_;  // in the order of their first use
  bool has_reported_ = false;
};

}  // namespace torch_ort::backend
