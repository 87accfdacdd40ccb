#pragma once

#include <torch/custom_class.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/compile/fx_lowering.h"
#include "backend/compile/graph_plans.h"
#include "backend/compile/native_stamps.h"

namespace torch_ort::backend {

// A lowered FX graph, which runs on cpu, cuda or ort tensors at any sizes.
class CompiledGraph : public torch::CustomClassHolder {
 public:
  // Each of `returns` is (base, dtype, sizes, strides, offset, the strides of the base, whether it
  // is conjugated): a view of one of the inputs or, counting on from those, of one of the
  // lowering's outputs. An empty `executor` means the default for the device. With `freeze`, cpu
  // and cuda tensors count as unchanged until an op writes them.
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
    bool conjugates;
  };

  uint64_t stamp_of(size_t index, const at::Tensor& input, const at::Tensor& operand);
  std::vector<c10::Storage> compute(const std::vector<at::Tensor>& inputs,
                                    const std::vector<int64_t>& symbols);
  void finish_mutations(const std::vector<at::Tensor>& inputs,
                        const std::vector<c10::Storage>& outputs) const;
  at::Tensor in_engine_memory(const at::Tensor& input) const;
  runtime::Donations offer_inputs(const std::vector<at::Tensor>& inputs,
                                  const std::vector<at::Tensor>& operands) const;

  std::vector<Return> returns_;
  std::vector<Mutation> mutations_;
  std::vector<OpSite> sites_;
  c10::Device device_;
  Engine& engine_;
  std::unique_ptr<GraphPlans> early_checks_;
  bool holds_writes_ = false;  // the graph has the early checks' result as its last input
  std::unique_ptr<GraphPlans> plans_;
  std::mutex mutex_;
  std::vector<NativeStamp> stamps_;  // empty without `freeze`
};

}  // namespace torch_ort::backend
