#include "aten_ops/lowering.h"

namespace torch_ort::aten_ops {

Values lower_whole(const Operator& op, Call& call) {
  if (numel(call.result()) == 0) return op.rule(call);
  const DType default_dtype = call.default_dtype();
  const auto body = [&op, default_dtype](Builder& g, std::vector<Argument> arguments,
                                         TensorTypes results) {
    Call inner(g, op.name, std::move(arguments), std::move(results), default_dtype);
    return op.rule(inner);
  };
  return add_aten_call(call.builder(),
                       {std::string(op.name), body, op.is_kernel_faster_on_cpu,
                        op.is_kernel_faster_on_gpu, default_dtype},
                       call.arguments(), call.results());
}

}  // namespace torch_ort::aten_ops
