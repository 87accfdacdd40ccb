#include "backend/lazy/recipe.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SequenceNumber.h>

#include <algorithm>
#include <array>

#include "backend/lazy/autograd_state.h"

namespace torch_ort::backend {
namespace {

using Kind = Recipe::Step::Kind;

constexpr int64_t kFewestLogits = int64_t{1} << 22;
constexpr size_t kMostSteps = 16;

at::Tensor tensor_on(c10::DataPtr data, size_t bytes, const View& view) {
  return view.on({c10::Storage::use_byte_size_t(), bytes, std::move(data)});
}

size_t bytes_of(const View& dense) {
  return at::detail::computeStorageNbytesContiguous(dense.sizes, dense.dtype.itemsize());
}

c10::weak_intrusive_ptr<LazyStorage> weak_pointer(LazyStorage& storage) {
  return c10::weak_intrusive_ptr(c10::intrusive_ptr<LazyStorage>::reclaim_copy(&storage));
}

bool fills_new_storage(const at::Tensor& x) {
  const LazyStorage& storage = lazy_storage(x);
  return x.is_contiguous() && x.nbytes() == storage.bytes && storage.is_blank() &&
         !storage.recipe && storage.slot == LazyStorage::kNoSlot && x.is_floating_point() &&
         x.itemsize() > 1 && x.scalar_type() != at::kDouble;
}

bool is_head(const OpCall& call) {
  const bool has_bias = call.op.name == "aten::addmm";
  if (!has_bias && call.op.name != "aten::mm") return false;
  const at::Tensor& logits = call.results[0];
  const aten_ops::Arguments x = call.arguments;
  if (has_bias && !(x[0].toTensor().sizes() == logits.sizes().slice(1) &&
                    x[3].toScalar().equal(1) && x[4].toScalar().equal(1))) {
    return false;
  }
  return is_large_head(logits.size(0), x[has_bias ? 1 : 0].toTensor().size(1), logits.size(1)) &&
         fills_new_storage(logits) && is_differentiated(call);
}

// It costs nothing if the recipe ends within the same trace.
at::Tensor private_copy(const at::Tensor& x, const Recipe::Record& record) {
  static const auto& copy =
      *std::ranges::find(aten_ops::operators(), "aten::copy", &aten_ops::Operator::name);
  View dense(x);
  const std::vector<int64_t> strides = at::infer_dense_strides(x.sizes(), x.strides());
  dense.strides.assign(strides.begin(), strides.end());
  dense.offset = 0;
  at::Tensor own = tensor_on(new_data_ptr(x.device().index(), x.nbytes()), x.nbytes(), dense);
  record({copy, std::array<c10::IValue, 3>{own, x, false}, {&own, 1}, settings_for(copy)});
  return own;
}

uint64_t sequence_number_of(const OpCall& call) {
  return is_differentiated(call) ? at::sequence_number::peek() - 1 : UINT64_MAX;
}

bool is_plain_number(const c10::IValue& x) {
  return x.isTensor() ? x.toTensor().unsafeGetTensorImpl()->is_wrapped_number() : x.isScalar();
}

std::optional<Kind> kind_of(const OpCall& call) {
  const std::string_view name = call.op.name;
  if (name == "aten::copy" || name == "aten::clone") return Kind::Copy;
  if (name == "aten::tanh") return Kind::Tanh;
  const bool multiplies = name == "aten::mul.Tensor" || name == "aten::mul.Scalar";
  if (!multiplies && name != "aten::div.Tensor" && name != "aten::div.Scalar") return std::nullopt;
  if (!is_plain_number(call.arguments[1])) return std::nullopt;
  return multiplies ? Kind::Multiply : Kind::Divide;
}

}  // namespace

bool is_large_head(int64_t rows, int64_t features, int64_t classes) {
  constexpr int64_t kFewestClasses = 4096;
  // A feed-forward layer widens less, and with few rows the weight is the larger tensor.
  return rows * classes >= kFewestLogits && classes >= std::max(kFewestClasses, 6 * features) &&
         rows >= features && features > 0;
}

bool Recipe::try_begin(const OpCall& call, const Record& record) {
  if (!call.op.is_layer || call.results[0].numel() < kFewestLogits || !is_head(call)) return false;
  std::vector<c10::IValue> arguments = call.arguments.vec();
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) argument = private_copy(argument.toTensor(), record);
  }
  LazyStorage& storage = lazy_storage(call.results[0]);
  storage.recipe = std::make_shared<Recipe>(std::vector<Step>{
      {Kind::Product, &call.op, call.settings, std::move(arguments), View(call.results[0]),
       weak_pointer(storage), 0, std::nullopt, sequence_number_of(call)}});
  return true;
}

bool Recipe::try_extend(const OpCall& call) {
  if (call.results.size() != 1 || call.results[0].numel() < kFewestLogits / 2) return false;
  const std::optional<Kind> kind = kind_of(call);
  if (!kind) return false;
  const at::Tensor& result = call.results[0];
  const size_t position = call.op.name == "aten::copy" ? 1 : 0;
  const at::Tensor& source = call.arguments[position].toTensor();
  if (!source.is_privateuseone() || source.sizes() != result.sizes()) return false;
  const std::shared_ptr<Recipe>& recipe = lazy_storage(source).recipe;
  if (!recipe || recipe->steps_.size() == kMostSteps || !fills_new_storage(result)) return false;
  const size_t earlier = recipe->step_of(lazy_storage(source));
  if (!has_whole_rows(source, recipe->steps_[earlier])) return false;

  std::vector<c10::IValue> arguments = call.arguments.slice(0, call.op.arity).vec();
  std::fill_n(arguments.begin(), position + 1, c10::IValue());
  LazyStorage& storage = lazy_storage(result);
  recipe->steps_.push_back({*kind, &call.op, call.settings, std::move(arguments), View(result),
                            weak_pointer(storage), earlier, View(source),
                            sequence_number_of(call)});
  storage.recipe = recipe;
  return true;
}

void Recipe::finish(LazyStorage& storage, const Record& record) {
  const std::shared_ptr<Recipe> recipe = storage.recipe;
  if (!recipe) return;
  // Until its last step is recorded, a cut must keep each result.
  std::vector<c10::DataPtr> temporaries;
  std::vector<c10::intrusive_ptr<LazyStorage>> storages;
  for (const Step& step : recipe->steps_) {
    auto own = step.storage.lock();
    if (own) own->recipe.reset();
    if (!own || !own->referenced) {
      const c10::DataPtr& data =
          temporaries.emplace_back(new_data_ptr(storage.device, bytes_of(step.result)));
      own = c10::intrusive_ptr<LazyStorage>::reclaim_copy(
          static_cast<LazyStorage*>(data.get_context()));
    }
    storages.push_back(std::move(own));
  }
  const auto tensor_of = [&](size_t step, const View& view) {
    return tensor_on(borrowed_data_ptr(*storages[step]), storages[step]->bytes, view);
  };
  for (size_t index = 0; index < storages.size(); ++index) {
    const Step& step = recipe->steps_[index];
    const at::Tensor result = tensor_of(index, step.result);
    std::vector<c10::IValue> arguments = step.arguments;
    if (step.read) {
      const bool names_result = step.op->name == "aten::copy";
      arguments[0] = result;
      arguments[names_result ? 1 : 0] = tensor_of(step.source, *step.read);
    }
    record({*step.op, arguments, {&result, 1}, step.settings});
  }
}

size_t Recipe::step_of(const LazyStorage& storage) const {
  return std::ranges::find(steps_, &storage,
                           [](const Step& step) { return step.storage._unsafe_get_target(); }) -
         steps_.begin();
}

std::vector<Recipe::Step> Recipe::steps_to(const LazyStorage& storage) const {
  std::vector<Step> steps{steps_[step_of(storage)]};
  while (steps.back().read) steps.push_back(steps_[steps.back().source]);
  std::ranges::reverse(steps);
  for (size_t index = 0; index < steps.size(); ++index) {
    steps[index].source = index - 1;
    steps[index].storage.reset();
  }
  return steps;
}

c10::Storage Recipe::make_again(std::vector<Step> steps, c10::DeviceIndex device) {
  const size_t bytes = bytes_of(steps.back().result);
  c10::Storage made = tensor_on(new_data_ptr(device, bytes), bytes, steps.back().result).storage();
  LazyStorage& storage = lazy_storage(made);
  steps.back().storage = weak_pointer(storage);
  storage.recipe = std::make_shared<Recipe>(std::move(steps));
  return made;
}

bool has_whole_rows(const at::Tensor& x, const Recipe::Step& step) {
  const int64_t classes = step.result.sizes.back();
  const auto starts_row = [&](int64_t position) { return position % classes == 0; };
  return x.dtype() == step.result.dtype && x.dim() > 0 && x.size(-1) == classes &&
         x.stride(-1) == 1 && starts_row(x.storage_offset()) &&
         std::ranges::all_of(x.strides().slice(0, x.dim() - 1), starts_row);
}

}  // namespace torch_ort::backend
