#pragma once

// Kernels that take their arguments as C++ values, for the commonest forms of call.
//
// The dispatcher boxes a tensor by copying it. If only Python held that tensor, PyTorch takes the
// GIL for the copy, and again to drop it. These kernels borrow their tensors instead.

#include <ATen/core/boxing/impl/boxing.h>
#include <torch/library.h>

#include <array>

#include "aten_ops/operator.h"

namespace torch_ort::backend {

template <size_t Count>
class BorrowedArguments {
 public:
  template <class... Values>
  explicit BorrowedArguments(const Values&... values) : boxes_{borrow(values)...} {}
  BorrowedArguments(const BorrowedArguments&) = delete;
  BorrowedArguments& operator=(const BorrowedArguments&) = delete;
  ~BorrowedArguments() {
    for (c10::IValue& box : boxes_) {
      if (box.isTensor()) c10::MaybeOwnedTraits<c10::IValue>::destroyBorrow(box);
    }
  }

  aten_ops::Arguments get() const { return boxes_; }

 private:
  static c10::IValue borrow(const at::Scalar& number) { return number; }
  static c10::IValue borrow(const at::Tensor& tensor) {
    return c10::MaybeOwnedTraits<at::Tensor>::createBorrow(tensor);
  }
  static c10::IValue borrow(const std::optional<at::Tensor>& tensor) {
    return tensor ? borrow(*tensor) : c10::IValue();
  }

  std::array<c10::IValue, Count> boxes_;
};

// `Boxed` is a boxed kernel. Its try_quickly() gives the result of a call, or nothing to have the
// call boxed. An op in place has no new result, and gives an undefined tensor.
template <class Boxed, class Self, class... Others>
class UnboxedKernel {
 public:
  using Result = std::conditional_t<std::is_same_v<Self, at::Tensor&>, Self, at::Tensor>;

  UnboxedKernel(c10::OperatorHandle handle, std::unique_ptr<Boxed> boxed)
      : handle_(std::move(handle)),
        quick_(boxed.get()),
        boxed_(c10::BoxedKernel::makeFromFunctor(std::move(boxed))) {}

  Result operator()(Self self, Others... others) const {
    std::optional<at::Tensor> result =
        quick_->try_quickly(BorrowedArguments<1 + sizeof...(Others)>(self, others...).get());
    if (!result) {
      return c10::impl::BoxedKernelWrapper<Result(Self, Others...)>::call(boxed_, handle_, {}, self,
                                                                          others...);
    }
    if constexpr (std::is_reference_v<Result>) {
      return self;
    } else {
      return std::move(*result);
    }
  }

 private:
  c10::OperatorHandle handle_;
  const Boxed* quick_;  // which `boxed_` owns
  c10::BoxedKernel boxed_;
};

// A word for each argument's type, with a mark on one that is written. It is empty unless there is
// one result, which is a tensor.
inline std::string form_of(const c10::FunctionSchema& schema) {
  if (schema.returns().size() != 1 || *schema.returns()[0].type() != *c10::TensorType::get()) {
    return {};
  }
  std::string form;
  for (const c10::Argument& argument : schema.arguments()) {
    form += (form.empty() ? "" : " ") + argument.type()->str();
    if (argument.alias_info() != nullptr) form += "!";
  }
  return form;
}

template <class Boxed>
torch::CppFunction unboxed_if_common(const c10::OperatorHandle& handle,
                                     std::unique_ptr<Boxed> boxed) {
  using T = const at::Tensor&;
  using S = const at::Scalar&;
  using Written = at::Tensor&;
  const auto make = [&]<class... Parameters>(void (* /*null*/)(Parameters...)) {
    return torch::CppFunction(UnboxedKernel<Boxed, Parameters...>(handle, std::move(boxed)));
  };
  const std::string form = form_of(handle.schema());
  if (form == "Tensor") return make(+[](T) {});
  if (form == "Tensor Scalar") return make(+[](T, S) {});
  if (form == "Tensor Tensor") return make(+[](T, T) {});
  if (form == "Tensor Tensor Scalar") return make(+[](T, T, S) {});
  if (form == "Tensor Tensor Tensor?") return make(+[](T, T, const std::optional<at::Tensor>&) {});
  if (form == "Tensor Tensor Tensor Scalar Scalar") return make(+[](T, T, T, S, S) {});
  if (form == "Tensor!") return make(+[](Written) {});
  if (form == "Tensor! Tensor") return make(+[](Written, T) {});
  if (form == "Tensor! Tensor Scalar") return make(+[](Written, T, S) {});
  if (form == "Tensor! Tensor Tensor Scalar") return make(+[](Written, T, T, S) {});
  return torch::CppFunction::makeFromBoxedFunctor(std::move(boxed));
}

}  // namespace torch_ort::backend
