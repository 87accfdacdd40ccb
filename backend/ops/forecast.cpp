#include "backend/ops/forecast.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <bit>

#include "backend/device/device.h"
#include "backend/lazy/arguments.h"
#include "runtime/aten/boxed_calls.h"
#include "runtime/aten/generators.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::backend {
namespace {

using graph::Ints;

constexpr size_t kRememberedCalls = 1024;
// The elements of all operands from which a trial is shrunk, and up to which one that cannot be
// shrunk is still quicker than a meta function in Python.
constexpr int64_t kFewestShrunk = 1 << 10;
constexpr int64_t kMostTried = 1 << 15;

// Appends all that an argument's forecast can depend on.
void add_words(const c10::IValue& argument, Ints& words) {
  if (argument.isTensor() && argument.toTensor().defined()) {
    const at::Tensor& x = argument.toTensor();
    words.insert(words.end(), {-1, static_cast<int64_t>(x.scalar_type()), x.dim(),
                               static_cast<int64_t>(x.key_set().raw_repr()),
                               int64_t{x.unsafeGetTensorImpl()->is_wrapped_number()}});
    words.insert(words.end(), x.sizes().begin(), x.sizes().end());
    words.insert(words.end(), x.strides().begin(), x.strides().end());
    if (x.is_cpu()) add_words(at::native::_local_scalar_dense_cpu(x), words);
  } else if (argument.isList()) {
    words.insert(words.end(), {-2, std::ssize(argument.toListRef())});
    for (const c10::IValue& item : argument.toListRef()) add_words(item, words);
  } else if (argument.isString()) {
    const std::string_view text = argument.toStringView();
    words.insert(words.end(), {-3, std::ssize(text)});
    words.insert(words.end(), text.begin(), text.end());
  } else if (argument.isInt() || argument.isBool()) {
    words.insert(words.end(), {argument.isInt() ? -4 : -5, argument.toScalar().toLong()});
  } else if (argument.isDouble() || argument.isComplexDouble()) {
    const c10::complex<double> number = argument.toScalar().toComplexDouble();
    words.insert(words.end(), {argument.isDouble() ? -6 : -7, std::bit_cast<int64_t>(number.real()),
                               std::bit_cast<int64_t>(number.imag())});
  } else {
    words.push_back(0);
  }
}

// The strides of a dense tensor whose axes are in the order of those of `like`.
at::DimVector strides_like(const at::Tensor& like, at::IntArrayRef sizes) {
  at::DimVector strides(sizes.size(), 1);
  for (int64_t axis = 0; axis < like.dim(); ++axis) {
    if (like.stride(axis) == 0) strides[axis] = 0;
    for (int64_t inner = 0; inner < like.dim(); ++inner) {
      if (like.stride(inner) != 0 && like.stride(inner) < like.stride(axis))
        strides[axis] *= std::max<int64_t>(sizes[inner], 1);
    }
  }
  return strides;
}

// Replaces a call's sizes with the smallest ones that are equal, less or greater where those are.
// So sizes of 1000, 64, 1 and 64 become 3, 2, 1 and 2.
class Shrinker {
 public:
  explicit Shrinker(aten_ops::Arguments arguments) {
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& x) {
        sizes_.insert(sizes_.end(), x.sizes().begin(), x.sizes().end());
      });
    }
    std::ranges::sort(sizes_);
    sizes_.erase(std::ranges::unique(sizes_).begin(), sizes_.end());
  }

  int64_t shrink(int64_t size) const {
    return std::ranges::lower_bound(sizes_, size) - sizes_.begin();
  }
  int64_t restore(int64_t size) const { return sizes_.at(size); }

 private:
  Ints sizes_{0, 1};
};

// Keeps the warnings of a trial from the user.
struct HeldWarnings final : c10::WarningHandler {
  void process(const c10::Warning& warning) override { held.push_back(warning); }

  std::vector<c10::Warning> held;
};

// One call of an op on stand-ins for its tensors, which are in `memory` or are meta tensors.
class Trial {
 public:
  Trial(const KernelOperator& op, aten_ops::Arguments arguments, c10::Device memory, bool shrinks)
      : op_(op), arguments_(arguments), memory_(memory) {
    if (shrinks) shrinker_.emplace(arguments);
  }

  std::optional<Forecast> run() {
    HeldWarnings warnings;
    std::optional<Forecast> forecast;
    try {
      const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
      forecast = call();
    } catch (const std::exception&) {
      return std::nullopt;  // the real call raises it again, with the real sizes
    }
    if (!forecast || warnings.held.empty()) return forecast;
    // Some are given only once in a process.
    for (const c10::Warning& warning : warnings.held) c10::warn(warning);
    return std::nullopt;
  }

 private:
  at::Tensor stand_in(const at::Tensor& x) const {
    if (!x.is_privateuseone()) return x;
    at::DimVector sizes(x.sizes());
    at::DimVector strides(x.strides());
    if (shrinker_) {
      for (int64_t& size : sizes) size = shrinker_->shrink(size);
      strides = strides_like(x, sizes);
    }
    const at::TensorOptions options = at::device(memory_).dtype(x.dtype());
    const auto extent = static_cast<int64_t>(at::detail::computeStorageNbytes(sizes, strides, 1));
    at::Tensor made = memory_.is_meta() ? at::empty_strided(sizes, strides, options)
                                        : at::ones({extent}, options).as_strided(sizes, strides);
    made._set_conj(x.is_conj());
    return made;
  }

  // An FFT of n real numbers has n / 2 + 1 complex ones along its last axis. This returns that axis
  // and the real call's result's size there, and fits a shrunk call's own argument for n.
  std::optional<std::pair<int64_t, int64_t>> fit_halved_axis(torch::jit::Stack& stack) const {
    const bool halves = op_.name.starts_with("aten::_fft_r2c") && arguments_[3].toBool();
    if (!shrinker_ || (!halves && !op_.name.starts_with("aten::_fft_c2r"))) return std::nullopt;
    const int64_t axis = arguments_[1].toIntVector().at(arguments_[1].toListRef().size() - 1);
    const int64_t given = arguments_[0].toTensor().size(axis);
    if (halves) return std::pair(axis, given / 2 + 1);
    const int64_t whole = arguments_[3].toInt();
    TORCH_CHECK(whole > 0 && whole / 2 + 1 == given);
    stack[3] = std::max<int64_t>(2 * (shrinker_->shrink(given) - 1), 1);
    return std::pair(axis, whole);
  }

  ForecastResult describe(const at::Tensor& result,
                          std::optional<std::pair<int64_t, int64_t>> halved) const {
    if (!result.defined()) return {};
    TORCH_CHECK(result.layout() == at::kStrided && result.device() == memory_ &&
                !result.is_quantized() && !result.is_nested());
    at::DimVector sizes(result.sizes());
    if (!shrinker_) return {result.scalar_type(), sizes, at::DimVector(result.strides())};
    for (int64_t axis = 0; axis < result.dim(); ++axis) {
      sizes[axis] =
          halved && halved->first == axis ? halved->second : shrinker_->restore(sizes[axis]);
    }
    return {result.scalar_type(), sizes, strides_like(result, sizes)};
  }

  std::optional<Forecast> call() const {
    torch::jit::Stack stack;
    for (const c10::IValue& argument : arguments_) {
      if (!runtime::is_generator(op_.handle.schema().arguments()[stack.size()])) {
        stack.push_back(map_tensors(argument, [&](const at::Tensor& x) { return stand_in(x); }));
      } else {
        stack.push_back(memory_.is_meta() ? c10::IValue()
                                          : runtime::library_generator(0, 0, memory_));
      }
    }
    const auto halved = fit_halved_axis(stack);
    Forecast before;
    for (const size_t position : op_.written)
      before.push_back(describe(stack[position].toTensor(), {}));
    runtime::call_boxed(op_.handle, stack);

    Forecast forecast;
    for (const c10::IValue& returned : stack) {
      const at::Tensor& result = returned.toTensor();
      const size_t index = forecast.size();
      const auto& [dtype, sizes, strides] = forecast.emplace_back(describe(result, halved));
      const bool was_laid_out = !before.empty() && c10::multiply_integers(before[index].sizes) != 0;
      const bool fits = was_laid_out
                            ? sizes == before[index].sizes && strides == before[index].strides
                            : !result.defined() || result.is_non_overlapping_and_dense();
      if (!fits) return std::nullopt;
    }
    return forecast;
  }

  const KernelOperator& op_;
  aten_ops::Arguments arguments_;
  c10::Device memory_;
  std::optional<Shrinker> shrinker_;
};

// What the tensors of a call come to.
struct Operands {
  Operands(const KernelOperator& op, aten_ops::Arguments arguments) {
    for (size_t position = 0; position < arguments.size(); ++position) {
      const bool is_out = op.handle.schema().arguments()[position].is_out();
      for_each_tensor(arguments[position], [&](const at::Tensor& x) {
        if (!x.is_privateuseone()) return;
        elements += std::max(x.numel(), static_cast<int64_t>(extent_in_bytes(x) / x.itemsize()) -
                                            x.storage_offset());
        has_integers = has_integers || (!is_out && at::isIntegralType(x.scalar_type(), false));
        has_empty_out = has_empty_out || (is_out && x.numel() == 0);
        has_complex = has_complex || x.is_complex();
      });
    }
  }

  int64_t elements = 0;
  bool has_integers = false;
  bool has_complex = false;
  bool has_empty_out = false;
};

bool trusts_meta_function(const KernelOperator& op, const Operands& operands) {
  if (!op.is_builtin()) return true;
  // Meta functions often resize an `out` to other strides than its kernel does.
  if (operands.has_empty_out) return false;
  // A row of the op table turns down bad indexing, which is then to raise at the call.
  if (operands.has_integers && !operands.has_complex &&
      op.handle.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
    return false;
  }
  // What a kernel saves for its backward pass often has other sizes on each device.
  return op.handle.schema().returns().size() == 1 || !op.written.empty() || op.keeps_sizes ||
         op.name == "aten::_ctc_loss";
}

std::optional<Forecast> find_results(const KernelOperator& op, aten_ops::Arguments arguments,
                                     c10::Device device) {
  if (op.name == "aten::_ctc_loss_backward") {  // which has no meta function
    const at::Tensor& scores = arguments[1].toTensor();
    return Forecast{{scores.scalar_type(), at::DimVector(scores.sizes()),
                     c10::contiguous_strides(scores.sizes())}};
  }
  const bool has_meta_function = op.handle.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  if (!has_meta_function && !op.keeps_sizes) return std::nullopt;
  const Operands operands(op, arguments);
  const NativeWork work(device);
  // Some kernels take indices on trust, so made-up ones could crash them.
  const bool can_try = op.is_builtin() && !op.may_have_dynamic_sizes &&
                       (!operands.has_integers || op.takes_any_strides);
  const bool shrinks = op.keeps_sizes && operands.elements >= kFewestShrunk;
  if (can_try && (shrinks || operands.elements <= kMostTried)) {
    return Trial(op, arguments, tape_of(device.index()).engine().memory, shrinks).run();
  }
  if (!has_meta_function || !trusts_meta_function(op, operands)) return std::nullopt;
  return Trial(op, arguments, c10::kMeta, false).run();
}

}  // namespace

std::optional<Forecast> forecast_results(const KernelOperator& op, aten_ops::Arguments arguments,
                                         c10::Device device) {
  thread_local runtime::WordsCache<std::optional<Forecast>> known(kRememberedCalls);
  Ints key{reinterpret_cast<int64_t>(&op),
           static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
  for (const c10::IValue& argument : arguments) add_words(argument, key);
  if (const auto* found = known.find(key)) return *found;
  std::optional<Forecast> forecast = find_results(op, arguments, device);
  known.erase(key);  // a meta function may have made the same call
  return known.insert(std::move(key), std::move(forecast));
}

}  // namespace torch_ort::backend
