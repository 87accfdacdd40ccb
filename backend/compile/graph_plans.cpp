#include "backend/compile/graph_plans.h"

#include "runtime/aten/math_settings.h"
#include "runtime/aten/types.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/strided.h"

namespace torch_ort::backend {

using namespace graph;

Window::Window(const at::Tensor& x, const Engine& engine) {
  const bool is_dense = x.is_non_overlapping_and_dense();
  const auto* first =
      static_cast<const std::byte*>(is_dense ? x.const_data_ptr() : x.storage().data());
  // The bytes that are skipped are in the same page as the first element.
  const int64_t skipped = engine.misalignment(first);
  start = first - skipped;
  offset = skipped / x.element_size();
  count =
      offset + (is_dense ? x.numel() : static_cast<int64_t>(x.storage().nbytes() / x.itemsize()));
  if (!is_dense) offset += x.storage_offset();
}

bool Window::exists(const at::Tensor& x, const Engine& engine) {
  return !x.is_neg() && engine.misalignment(x.const_data_ptr()) % x.element_size() == 0;
}

GraphCall::GraphCall(const std::vector<at::Tensor>& inputs, std::vector<int64_t> symbols,
                     const Engine& engine)
    : inputs(inputs), symbol_count(symbols.size()), integers(std::move(symbols)) {
  for (const at::Tensor& x : inputs) describe(x, engine);
}

void GraphCall::describe(const at::Tensor& x, const Engine& engine) {
  const Window window(x, engine);
  structure.insert(structure.end(), {static_cast<int64_t>(x.scalar_type()), x.dim()});
  for (const at::IntArrayRef numbers : {x.sizes(), x.strides()}) {
    for (const int64_t number : numbers) {
      structure.push_back(is_structural(number) ? number : kInteger);
      integers.push_back(number);
    }
  }
  integers.insert(integers.end(), {window.offset, window.count});
}

std::shared_ptr<const Executable> GraphPlans::get(const GraphCall& call,
                                                  const runtime::Donations& offered,
                                                  std::span<const uint64_t> stamps,
                                                  explanation::Preparation& work) {
  Ints structure = call.structure;
  for (const bool is_convolution : {false, true})
    structure.push_back(runtime::allows_bfloat16(kSettingsAtRun, is_convolution));
  for (const runtime::Donation& donation : offered)
    structure.push_back(static_cast<int64_t>(donation.output));
  const auto lower_call = [&](std::span<const Dim> integers) {
    Lowered lowered = lower(call, integers);
    lowered.offered = offered;
    return lowered;
  };
  const std::lock_guard lock(mutex_);
  const auto stamp_of = [&](size_t input) { return stamps.empty() ? 0 : stamps[input]; };
  return plans_.get(structure, call.integers, lower_call, stamp_of, work);
}

Lowered GraphPlans::lower(const GraphCall& call, std::span<const Dim> integers) const {
  const auto take = [&](size_t count) {
    const auto taken = integers.first(count);
    integers = integers.subspan(count);
    return Shape(taken.begin(), taken.end());
  };
  const Shape symbols = take(call.symbol_count);
  Lowered lowered{.ops = ops_};
  Builder g;
  Values values;
  for (const at::Tensor& x : call.inputs) {
    const auto& [dtype, shape] = graph_[graph_.inputs[values.size()]].type;
    const Layout layout{take(x.dim()), take(x.dim()), take(1)[0]};
    TORCH_CHECK(layout.sizes == substitute(shape, symbols) &&
                    x.scalar_type() == runtime::scalar_type(dtype),
                "a compiled graph got a ", x.scalar_type(), " tensor of sizes ", x.sizes(),
                " where tracing promised ", runtime::scalar_type(dtype), " and ",
                at::IntArrayRef(evaluate(shape, call.integers)),
                "; if it comes from a custom op, that op's fake kernel is wrong");
    lowered.input_slots.push_back(values.size());
    values.push_back(read_strided(g.input({dtype, memory_shape(layout, take(1)[0])}), layout));
  }
  for (const Value output : splice(g, graph_, values, bind_symbols(symbols))) g.output(output);
  lowered.graph = std::move(g).finish();
  return lowered;
}

}  // namespace torch_ort::backend
