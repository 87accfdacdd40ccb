#include <gtest/gtest.h>

#include <set>

#include "runtime/cuda/kernel/launches.h"
#include "runtime/graph/ops.h"
#include "runtime/plan/scratch.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;

KernelPlan make_plan(const Graph& graph) {
  return KernelPlan(plan::make_plan(graph, {}, gpu_target({{.op = Op::MatMul}})));
}

KernelPlan plan_add_div_argmax(DType dtype, const Shape& shape) {
  Builder g;
  const auto operand = [&] { return widen(g.input({dtype, shape})); };
  const Value total = operand() + operand();
  g.output(reduce(Op::ArgMax, total / operand(), {1}));
  return make_plan(std::move(g).finish());
}

bool mentions(const KernelPlan& plan, const std::string& text) {
  return plan.sources.at(0).find(text) != std::string::npos;
}

TEST(Plan, FusesWithoutScratchMemory) {
  const KernelPlan plan = plan_add_div_argmax(DType::Float32, {16384, 8192});
  EXPECT_EQ(plan.steps.size(), 1);
  EXPECT_LE(assign_scratch(plan.memory, {}).bytes, 256);
}

TEST(Plan, LoadsSixteenBytesAtATime) {
  for (const auto& [dtype, lanes] : {std::pair{DType::Float32, "4"}, {DType::BFloat16, "8"}}) {
    const KernelPlan plan = plan_add_div_argmax(dtype, {10, 64});
    EXPECT_TRUE(mentions(plan, std::string("kLanes = ") + lanes));
    EXPECT_TRUE(mentions(plan, "load_constant<kLanes>"));
  }
  EXPECT_FALSE(mentions(plan_add_div_argmax(DType::Float32, {10, 63}), "load_constant<kLanes>"));
}

TEST(Plan, KeepsSizesOutOfTheSource) {
  std::set<std::vector<std::string>> kernels;
  for (const int64_t rows : {3, 10, 257, 4096, 100000}) {
    for (const int64_t columns : {8, 12, 100, 768, 4100, 20000}) {
      kernels.insert(plan_add_div_argmax(DType::Float32, {rows, columns}).sources);
    }
  }
  EXPECT_EQ(kernels.size(), 2);  // its loop is unrolled for large tensors
}

TEST(Plan, WidensIndicesForLargeTensors) {
  EXPECT_TRUE(mentions(plan_add_div_argmax(DType::Float32, {1 << 16, 1 << 16}), "index_t = u64"));
  EXPECT_TRUE(mentions(plan_add_div_argmax(DType::Float32, {4, 4}), "index_t = unsigned"));
}

TEST(Plan, ReusesScratchMemory) {
  Builder g;
  const Value weight = g.input({DType::Float32, {256, 256}});
  Value x = weight;
  for (int layer = 0; layer < 10; ++layer) x = tanh(matmul(x, weight));
  g.output(x);
  const KernelPlan plan = make_plan(std::move(g).finish());
  EXPECT_EQ(plan.steps.size(), 20);
  EXPECT_EQ(plan.sources.size(), 1);
  EXPECT_LT(assign_scratch(plan.memory, {}).bytes, 3 * 256 * 256 * 4);
}

TEST(Plan, WritesOverAnOperandOnlyWhereItIsRead) {
  const auto count_matrices = [](Value (*between)(Value)) {
    Builder g;
    const Value x = g.input({DType::Float32, {256, 256}});
    g.output(matmul(between(matmul(x, x)), x));
    return assign_scratch(make_plan(std::move(g).finish()).memory, {}).bytes / (256 * 256 * 4);
  };
  EXPECT_EQ(count_matrices([](Value x) { return tanh(x); }), 1);
  EXPECT_EQ(count_matrices([](Value x) { return x + swap_axes(x, 0, 1); }), 2);
  EXPECT_EQ(count_matrices([](Value x) { return x - sum(x, {1}); }), 2);
}

}  // namespace
}  // namespace torch_ort::runtime::cuda
