// Whole calls of PyTorch's ops (runtime/graph/aten_call.h), made through the dispatcher.

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/aten/operators.h"
#include "runtime/aten/types.h"
#include "runtime/graph/aten_call.h"
#include "runtime/library/family.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;
using Kind = AtenCall::Slot::Kind;

// Gives each argument of a node the form that the op's schema asks for.
class Unpacker {
 public:
  explicit Unpacker(const Call& call)
      : call_(call), operand_(call.operands.begin()), sizes_(call.node.sizes.begin()) {}

  c10::IValue next(const AtenCall::Slot& slot, c10::TypePtr type) {
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    const auto to_scalar = [](auto number) { return at::Scalar(number); };
    switch (slot.kind) {
      case Kind::None: return type == c10::TensorType::get() ? at::Tensor() : c10::IValue();
      case Kind::Tensor: return *operand_++;
      case Kind::Number: return number(operand_++->item(), slot.dtype, type);
      case Kind::Literal:
      case Kind::Real: return number(std::visit(to_scalar, slot.number()), slot.dtype, type);
      case Kind::Integer: return integer(sizes_++->front(), type);
      case Kind::Text: return slot.text;
      case Kind::Integers:
      case Kind::Tensors: return list(slot, type->expectRef<c10::ListType>().getElementType());
    }
    internal_error("an argument is of no known kind");
  }

 private:
  static c10::IValue number(at::Scalar value, DType dtype, const c10::TypePtr& type) {
    if (dtype == DType::Bool) value = value.toBool();
    if (type == c10::FloatType::get()) return value.toDouble();
    if (type == c10::TensorType::get()) return at::native::wrapped_scalar_tensor(value);
    return value;
  }

  c10::IValue integer(const Dim& size, const c10::TypePtr& type) const {
    const int64_t value = size.evaluate(call_.plan_sizes);
    return number(value, type == c10::BoolType::get() ? DType::Bool : DType::Int64, type);
  }

  c10::IValue list(const AtenCall::Slot& slot, const c10::TypePtr& item_type) {
    c10::impl::GenericList items(item_type);
    for (const bool is_present : slot.is_present)
      items.push_back(is_present ? *operand_++ : c10::IValue());
    if (slot.kind == Kind::Integers) {
      for (const Dim& size : *sizes_++) items.push_back(integer(size, item_type));
    }
    return items;
  }

  const Call& call_;
  Tensors::const_iterator operand_;
  std::vector<Shape>::const_iterator sizes_;
};

Tensors call_kernel(Call& call) {
  const AtenCall& aten = *call.node.call;
  const c10::OperatorHandle op = handle_of(aten.name);
  Unpacker unpacker(call);
  torch::jit::Stack stack;
  for (const c10::Argument& formal : op.schema().arguments())
    stack.push_back(unpacker.next(aten.slots[stack.size()], formal.type()));
  op.callBoxed(stack);
  Tensors results;
  for (const c10::IValue& returned : stack) {
    // The default dtype, which some results have, may have changed since the op was recorded.
    const at::ScalarType dtype = scalar_type(aten.result_dtypes[results.size()]);
    const at::Tensor& result = returned.toTensor();
    results.push_back(result.defined() ? result.to(dtype) : result);
  }
  return results;
}

}  // namespace

Family aten_calls(Hardware hardware) {
  const auto accept = [hardware](const Graph& /*graph*/, const Node& node,
                                 bool /*has_extras*/) -> std::optional<Attributes> {
    const AtenCall& call = *node.call;
    const bool is_faster =
        hardware.is_cpu ? call.is_kernel_faster_on_cpu : call.is_kernel_faster_on_gpu;
    if (call.body && !is_faster) return std::nullopt;
    // Any CUDA kernel may wait for the GPU, which a capture does not allow.
    return hardware.is_cpu ? Attributes{} : Attributes{{plan::kNeedsHost, int64_t{1}}};
  };
  return {{{.op = Op::Aten, .allocates_result = true, .accept = accept}, call_kernel}};
}

}  // namespace torch_ort::runtime::library
