// Reads a trace (trace.h) and runs each op's rule.

#include <algorithm>
#include <bit>
#include <utility>

#include "aten_ops/lowering.h"
#include "backend/lazy/late_operator.h"
#include "backend/lazy/trace.h"
#include "runtime/graph/kernel_call.h"
#include "runtime/graph/strided.h"

namespace torch_ort::backend {
namespace {

using namespace aten_ops;

class TraceLowering {
 public:
  TraceLowering(std::span<const int64_t> words, std::span<const Dim> integers) {
    const size_t slot_words = words.back() * kWordsPerSlot;
    const size_t op_words = words.size() - 1 - slot_words;
    words_ = words.subspan(op_words, slot_words);
    integers_ = integers.last(words.back());
    while (!words_.empty()) {
      slots_.push_back({take<DType>(), take_integer(), take<bool>(), take<bool>()});
    }
    words_ = words.first(op_words);
    integers_ = integers;
  }

  Lowered lower() && {
    while (!words_.empty()) lower_op();
    for (size_t index = 0; index < slots_.size(); ++index) {
      if (!slots_[index].is_output) continue;
      // A buffer has no shape, so a last Reshape would only be a copy.
      const Value contents = memory(index, {{slots_[index].count}, {1}});
      g_.output(contents.node().op == Op::Reshape ? contents.input(0) : contents);
      if (const auto input = slots_[index].input) {
        lowered_.offered.push_back({*input, lowered_.output_slots.size()});
      }
      lowered_.output_slots.push_back(index);
    }
    for (const Value witness : witnesses_) g_.output(witness);
    g_.keep_guards();  // a bad index is reported even if its result was dropped
    lowered_.graph = std::move(g_).finish();
    return std::move(lowered_);
  }

 private:
  struct Slot {
    DType dtype;
    Dim count;
    bool has_buffer;
    bool is_output;
    std::optional<size_t> input;
    std::optional<Value> memory;  // its contents at this point of the trace
  };

  struct Tensor {
    int64_t slot;
    TensorType type;
    Layout layout;
    int64_t flags;  // kIsComplex and kIsConj
  };

  template <class T>
  T take() {
    const int64_t word = words_.front();
    words_ = words_.subspan(1);
    return static_cast<T>(word);
  }

  Ints take_ints(size_t count) {
    const auto taken = words_.first(count);
    words_ = words_.subspan(count);
    return {taken.begin(), taken.end()};
  }

  Dim take_integer() {
    const Dim& integer = integers_.front();
    integers_ = integers_.subspan(1);
    return integer;
  }

  Dim take_size() {
    const auto word = take<int64_t>();
    return word == kInteger ? take_integer() : word;
  }

  Shape take_sizes(size_t count) {
    Shape sizes(count);
    for (Dim& size : sizes) size = take_size();
    return sizes;
  }

  Tensor take_tensor() {
    const auto slot = take<int64_t>();
    const auto word = take<int64_t>();
    const size_t rank = word % kIsComplex;
    Layout layout{take_sizes(rank), take_sizes(rank), take_integer()};
    const DType dtype = slot < 0 ? static_cast<DType>(-1 - slot) : slots_[slot].dtype;
    return {slot, {dtype, layout.sizes}, std::move(layout), word & (kIsComplex | kIsConj)};
  }

  Value take_scalar() {
    const auto dtype = take<DType>();
    return cast(g_.scalar(is_floating(dtype) ? DType::Float64 : DType::Int64), dtype);
  }

  Argument take_argument() {
    switch (take<Tag>()) {
      case Tag::None: return {};
      case Tag::Tensor: {
        const Tensor tensor = take_tensor();
        if (kernel_ != nullptr) operands_.push_back(form_of(tensor, !kernel_->takes_any_strides));
        return read(tensor);
      }
      case Tag::Integer: return take_size();
      case Tag::Integers: return take_sizes(take<size_t>());
      case Tag::Real: return std::bit_cast<double>(take<int64_t>());
      case Tag::Number: return PythonNumber{take_scalar()};
      case Tag::HostTensor:
        if (kernel_ != nullptr) operands_.push_back({.is_on_host = true});
        return take_scalar();
      case Tag::Complex:
        return OptionalValues{g_.scalar(DType::Float64), g_.scalar(DType::Float64)};
      case Tag::Text: {
        const Ints characters = take_ints(take<size_t>());
        return std::string(characters.begin(), characters.end());
      }
      case Tag::Fixed: {
        const auto dtype = take<DType>();
        const auto bits = take<int64_t>();
        return PythonNumber{
            g_.constant(dtype, is_floating(dtype) ? Number(std::bit_cast<double>(bits)) : bits)};
      }
      case Tag::List: {
        OptionalValues values(take<size_t>());
        for (auto& value : values) value = value_of(take_argument());
        return values;
      }
    }
    internal_error("a trace is malformed");
  }

  // The first use of a buffer decides the shape of its input. A storage that nothing has written
  // reads as zeros.
  Value memory(size_t index, const Layout& layout) {
    Slot& slot = slots_[index];
    if (slot.memory) return *slot.memory;
    const TensorType type{slot.dtype, memory_shape(layout, slot.count)};
    if (slot.has_buffer) {
      slot.input = lowered_.input_slots.size();
      lowered_.input_slots.push_back(index);
    }
    return slot.memory.emplace(slot.has_buffer ? g_.input(type) : full(g_, type, 0));
  }

  Value read(const Tensor& tensor) {
    if (tensor.slot < 0) return full(g_, tensor.type, 0);
    return read_strided(memory(tensor.slot, tensor.layout), tensor.layout);
  }

  void write(const Tensor& tensor, Value value) {
    if (tensor.slot < 0) return;
    const Layout& layout = tensor.layout;
    Slot& slot = slots_[tensor.slot];
    slot.memory = layout.fills(slot.count) ? to_memory(value, layout)
                                           : write_strided(memory(tensor.slot, layout), value,
                                                           layout.strides, layout.offset);
  }

  static TensorForm form_of(const Tensor& tensor, bool has_order) {
    TensorForm form{(tensor.flags & kIsComplex) != 0, (tensor.flags & kIsConj) != 0};
    if (!has_order) return form;
    Layout layout = tensor.layout;
    if (form.is_complex) {
      layout.sizes.pop_back();
      layout.strides.pop_back();
    }
    form.order = layout.memory_order();
    return form;
  }

  Values call_kernel(const Call& call, std::span<const Tensor> results) {
    KernelCall kernel{{.name = kernel_->full_name, .default_dtype = call.default_dtype()},
                      std::exchange(operands_, {})};
    for (const Tensor& result : results) kernel.results.push_back(form_of(result, true));
    Values values = add_kernel_call(g_, std::move(kernel), call.arguments(), call.results(),
                                    kernel_->has_checks);
    if (kernel_->has_checks) {
      const auto kept = std::ranges::find_if(results, [](const Tensor& x) { return x.slot >= 0; });
      const Value value = values[kept - results.begin()];
      const Shape ones(value.rank(), 1);
      witnesses_.push_back(slice(value, Shape(value.rank(), 0), ones, ones));
    }
    return values;
  }

  void lower_call(const Operator& op, DType default_dtype) {
    kernel_ = op.rule == nullptr ? static_cast<const LateOperator*>(&op) : nullptr;
    std::vector<Argument> arguments(op.arity);
    for (const Parameter& parameter : op.parameters)
      arguments[parameter.position] = take_argument();
    if (op.is_random)
      arguments.insert(arguments.end(), {g_.scalar(DType::Int64), g_.scalar(DType::Int64)});
    std::vector<Tensor> results(take<size_t>());
    std::vector<TensorType> types;
    for (Tensor& result : results) {
      result = take_tensor();
      types.push_back(result.type);
    }
    Call call(g_, op.name, std::move(arguments), std::move(types), default_dtype);
    const Values values =
        kernel_ != nullptr ? call_kernel(call, results) : aten_ops::lower(op, call);
    for (size_t i = 0; i < results.size(); ++i) write(results[i], values[i]);
  }

  void lower_op() {
    const auto& op = *reinterpret_cast<const Operator*>(take<intptr_t>());  // NOLINT(*-int-to-ptr)
    const auto default_dtype = take<DType>();
    g_.use_settings(take<graph::MathSettings>());
    g_.use_origin(static_cast<OpIndex>(lowered_.ops.size()));
    lowered_.ops.push_back(&op);
    const size_t known_checks = g_.check_count();
    const Operator* row = row_of_items(op);
    for (size_t left = row != nullptr ? take<size_t>() : 1; left != 0; --left) {
      lower_call(row != nullptr ? *row : op, default_dtype);
    }
    ensure(op.has_checks || g_.check_count() == known_checks, "a row lacks `checks: true`");
    lowered_.check_ops.resize(g_.check_count(), lowered_.ops.size() - 1);
  }

  std::span<const int64_t> words_;
  std::span<const Dim> integers_;
  std::vector<Slot> slots_;
  Builder g_;
  Lowered lowered_;
  const LateOperator* kernel_ = nullptr;  // the op being read, if PyTorch's kernel computes it
  std::vector<TensorForm> operands_;      // of that op
  // An element from each kernel that can fail. As an output, it makes the kernel run even if its
  // results were dropped.
  Values witnesses_;
};

}  // namespace

Lowered lower_trace(std::span<const int64_t> words, std::span<const Dim> integers) {
  return TraceLowering(words, integers).lower();
}

}  // namespace torch_ort::backend
