#include "backend/compile/graph_plans.h"

#include "runtime/aten_types.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/strided.h"

namespace torch_ort::backend {
namespace {

using namespace graph;

bool is_aligned_address(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % runtime::kBufferAlignment == 0;
}

}  // namespace

Window::Window(const at::Tensor& x) {
  if (x.is_non_overlapping_and_dense() && is_aligned_address(x.const_data_ptr())) {
    start = x.const_data_ptr();
    count = x.numel();
  } else {
    start = x.storage().data();
    count = static_cast<int64_t>(x.storage().nbytes() / x.itemsize());
    offset = x.storage_offset();
  }
}

bool Window::is_aligned() const { return is_aligned_address(start); }

GraphCall::GraphCall(const std::vector<at::Tensor>& inputs, std::vector<int64_t> symbols)
    : inputs(inputs), symbol_count(symbols.size()), integers(std::move(symbols)) {
  for (const at::Tensor& x : inputs) {
    const Window window(x);
    structure.insert(structure.end(), {static_cast<int64_t>(x.scalar_type()), x.dim()});
    for (const at::IntArrayRef numbers : {x.sizes(), x.strides()}) {
      for (const int64_t number : numbers) {
        structure.push_back(is_structural(number) ? number : kInteger);
        integers.push_back(number);
      }
    }
    integers.insert(integers.end(), {window.offset, window.count});
  }
}

std::shared_ptr<const Executable> GraphPlans::get(const GraphCall& call,
                                                  const runtime::Donations& offered,
                                                  std::span<const uint64_t> stamps,
                                                  explanation::Preparation& work) {
  Ints structure = call.structure;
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
