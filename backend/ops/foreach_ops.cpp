// A _foreach_ op is recorded as one op that applies a row of the op table to each item of its
// lists, so an optimizer's step is a few ops for any number of parameters. That covers floating
// tensors whose items agree in dtype and sizes. For others, PyTorch loops over the items.

#include <torch/library.h>

#include <algorithm>
#include <array>

#include "backend/device/allocator.h"
#include "backend/lazy/late_operator.h"
#include "backend/lazy/trace.h"
#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

// An op's name after "_foreach_", and the row for its items.
struct Pairing {
  std::string_view op;
  std::string_view row;
};

constexpr auto kPairings = std::to_array<Pairing>({
    {"add.List", "add.Tensor"},
    {"add.Tensor", "add.Tensor"},
    {"add.Scalar", "add.Scalar"},
    {"add.ScalarList", "add.Scalar"},
    {"sub.List", "sub.Tensor"},
    {"sub.Scalar", "sub.Scalar"},
    {"sub.ScalarList", "sub.Scalar"},
    {"mul.List", "mul.Tensor"},
    {"mul.Tensor", "mul.Tensor"},
    {"mul.Scalar", "mul.Scalar"},
    {"mul.ScalarList", "mul.Scalar"},
    {"div.List", "div.Tensor"},
    {"div.Tensor", "div.Tensor"},
    {"div.Scalar", "div.Scalar"},
    {"div.ScalarList", "div.Scalar"},
    {"addcmul.Scalar", "addcmul"},
    {"addcmul.ScalarList", "addcmul"},
    {"addcdiv.Scalar", "addcdiv"},
    {"addcdiv.ScalarList", "addcdiv"},
    {"lerp.List", "lerp.Tensor"},
    {"lerp.Scalar", "lerp.Scalar"},
    {"lerp.ScalarList", "lerp.Scalar"},
    {"maximum.List", "maximum"},
    {"minimum.List", "minimum"},
    {"clamp_min.Scalar", "clamp_min"},
    {"clamp_max.Scalar", "clamp_max"},
    {"pow.Scalar", "pow.Tensor_Scalar"},
    {"abs", "abs"},
    {"neg", "neg"},
    {"sign", "sign"},
    {"sqrt", "sqrt"},
    {"rsqrt", "rsqrt"},
    {"reciprocal", "reciprocal"},
    {"zero", "zero"},
    {"copy", "copy"},
    {"norm.Scalar", "linalg_vector_norm"},
});

class ForeachKernel final : public c10::OperatorKernel {
 public:
  ForeachKernel(const c10::OperatorHandle& handle, const aten_ops::Operator& row)
      : op_(*new LateOperator(c10::toString(handle.operator_name()))),
        row_(row),
        is_in_place_(handle.schema().is_mutable()),
        is_norm_(row.name == "aten::linalg_vector_norm") {
    op_.row = &row;
    op_.is_pointwise = row.is_pointwise;
    const c10::FunctionSchema& schema = handle_of(row.name).schema();
    for (const c10::Argument& formal : schema.arguments())
      defaults_.push_back(formal.default_value().value_or(c10::IValue()));
    for (const c10::Argument& formal : handle.schema().arguments()) {
      const auto position = static_cast<int>(positions_.size());
      positions_.push_back(schema.argumentIndexWithName(formal.name()).value_or(position));
    }
  }

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    if (!try_record(*stack))
      handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  }

 private:
  // The row's arguments for one item after another. It is empty unless the lists are equally long.
  std::vector<c10::IValue> by_item(aten_ops::Arguments arguments) const {
    const size_t count = arguments[0].toListRef().size();
    std::vector<c10::IValue> items;
    items.reserve(count * row_.arity);
    for (size_t item = 0; item < count; ++item)
      items.insert(items.end(), defaults_.begin(), defaults_.end());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const bool is_list = arguments[i].isList();
      const aten_ops::Arguments given = is_list ? arguments[i].toListRef() : arguments.slice(i, 1);
      if (is_list ? given.size() != count : given[0].isTensor() && given[0].toTensor().dim() != 0) {
        return {};
      }
      for (size_t item = 0; item < count; ++item)
        items[item * row_.arity + positions_[i]] = given[is_list ? item : 0];
    }
    return items;
  }

  // Whether the result has the dtype and the sizes of `self`, and PyTorch would find nothing wrong.
  bool agrees(const at::Tensor& self, const c10::IValue& argument) const {
    if (!argument.isTensor()) return !argument.isBool() || row_.name == "aten::copy" || is_norm_;
    const at::Tensor& x = argument.toTensor();
    if (!x.defined() || x.device() != self.device()) return false;
    if (is_in_place_ && x.is_alias_of(self) && !x.is_same(self)) return false;
    if (x.dim() == 0 && self.dim() != 0) return x.is_floating_point();
    return x.dtype() == self.dtype() && x.sizes() == self.sizes();
  }

  bool covers(aten_ops::Arguments item, c10::Device device) const {
    const at::Tensor& self = item[0].toTensor();
    const auto is_agreed = [&](const c10::IValue& argument) { return agrees(self, argument); };
    // lerp does not promote its end, even one with no axes.
    if (row_.name.starts_with("aten::lerp") && item[1].toTensor().dtype() != self.dtype())
      return false;
    return self.defined() && self.device() == device && self.is_floating_point() &&
           self.numel() != 0 && is_lowerable(row_, item) && self.is_non_overlapping_and_dense() &&
           std::ranges::all_of(item.slice(1), is_agreed) && (!is_norm_ || item.back().isNone());
  }

  at::Tensor result_for(const at::Tensor& self) const {
    if (is_in_place_) return self;
    if (is_norm_) return new_tensor({}, {}, self.scalar_type(), self.device());
    return new_tensor(self.sizes(), self.strides(), self.scalar_type(), self.device());
  }

  bool try_record(torch::jit::Stack& stack) const {
    const std::vector<c10::IValue> items = by_item(torch::jit::last(stack, positions_.size()));
    if (items.empty() || !items[0].toTensor().is_privateuseone()) return false;
    const c10::Device device = items[0].toTensor().device();
    std::vector<at::Tensor> results;
    results.reserve(items.size() / row_.arity);
    for (size_t start = 0; start < items.size(); start += row_.arity) {
      if (!covers(aten_ops::Arguments(items).slice(start, row_.arity), device)) return false;
      results.push_back(result_for(items[start].toTensor()));
    }
    // Autograd leaves this to the kernel of an op on lists.
    for (size_t i = 0; is_in_place_ && i < results.size(); ++i)
      results[i].unsafeGetTensorImpl()->bump_version();
    if (!record_call(op_, items, results, settings_for(row_), device.index())) return false;
    torch::jit::drop(stack, positions_.size());
    if (!is_in_place_) stack.emplace_back(std::move(results));
    return true;
  }

  LateOperator& op_;
  const aten_ops::Operator& row_;
  bool is_in_place_;
  bool is_norm_;
  std::vector<c10::IValue> defaults_;  // of the row's arguments
  std::vector<size_t> positions_;      // among those, of each of the op's own
};

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  for (const auto& [op, row] : kPairings) {
    const size_t dot = std::min(op.find('.'), op.size());
    const std::string overload(op.substr(std::min(dot + 1, op.size())));
    for (const char* suffix : {"", "_"}) {
      const c10::OperatorName name(c10::str("aten::_foreach_", op.substr(0, dot), suffix),
                                   overload);
      const auto handle = c10::Dispatcher::singleton().findSchema(name);
      if (!handle) continue;  // there is no norm in place
      m.impl(c10::toString(name).c_str(),
             torch::CppFunction::makeFromBoxedFunctor(std::make_unique<ForeachKernel>(
                 *handle, *find_operator(c10::str("aten::", row)))));
    }
  }
}

}  // namespace
}  // namespace torch_ort::backend
