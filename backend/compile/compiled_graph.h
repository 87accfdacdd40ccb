#pragma once

#include <torch/custom_class.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/compile/early_checks.h"
#include "backend/compile/fx_lowering.h"
#include "backend/engine/engine.h"
#include "backend/engine/explanation.h"
#include "runtime/lru_cache.h"

namespace torch_ort::backend {

// A lowered FX graph, which runs on cpu, cuda or ort tensors at any sizes.
class CompiledGraph : public torch::CustomClassHolder {
 public:
  // Each of `returns` is (base, dtype, sizes, strides, offset, the strides of the base): a view of
  // one of the inputs or, counting on from those, of one of the lowering's outputs. An empty
  // `executor` means the default for the device. With `freeze`, cpu and cuda tensors count as
  // unchanged while their versions are.
  CompiledGraph(const c10::intrusive_ptr<FxLowering>& lowering, const c10::IValue& returns,
                c10::Device device, const std::string& executor, bool freeze);

  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs, const std::vector<int64_t>& symbols);

 private:
  struct Return {
    size_t base;
    at::ScalarType dtype;
    graph::Shape sizes;
    graph::Shape strides;
    graph::Dim offset;
    graph::Shape base_strides;
  };

  // The graph at one set of sizes and layouts.
  struct Bound {
    Executable executable;
    std::unique_ptr<EarlyChecks> early_checks;
  };

  // The last cpu or cuda tensor that came as some input.
  struct Seen {
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensor;
    int64_t version = 0;
    uint64_t stamp = 0;
  };

  uint64_t stamp_of(size_t index, const at::Tensor& input, const at::Tensor& operand);
  std::vector<c10::Storage> compute(const std::vector<at::Tensor>& inputs,
                                    const std::vector<int64_t>& symbols);
  at::Tensor in_engine_memory(const at::Tensor& input) const;
  std::shared_ptr<const Bound> bind(const std::vector<at::Tensor>& inputs,
                                    const std::vector<int64_t>& symbols,
                                    explanation::Preparation& work);

  explanation::Ops ops_;
  graph::Graph graph_;
  std::vector<Return> returns_;
  c10::Device device_;
  Engine& engine_;
  std::mutex mutex_;
  std::vector<Seen> seen_;  // empty without `freeze`
  runtime::WordsCache<std::shared_ptr<const Bound>> bound_;
};

}  // namespace torch_ort::backend
