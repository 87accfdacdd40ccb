// A program that uses ONNX Runtime itself may have made the process's one environment first.

#include <gtest/gtest.h>

#include "runtime/graph/ops.h"
#include "runtime/ort/api.h"
#include "runtime/ort/executor.h"

namespace torch_ort::runtime::ort {
namespace {

TEST(EnvironmentTest, ServesWithoutAThreadPoolAndWithAnAllocator) {
  set_library_path(ONNXRUNTIME_LIBRARY);
  OrtEnv* users = nullptr;
  check(api().CreateEnv(ORT_LOGGING_LEVEL_FATAL, "the program's own", &users));
  check(api().CreateAndRegisterAllocator(users, &cpu_memory(), nullptr));
  const auto executor = make_executor({kCpuProvider, {}, /*threads=*/2, {}});
  api().ReleaseEnv(users);

  graph::Builder g;
  const graph::Value x = g.input({graph::DType::Float32, {2}});
  g.output(x * x + x);
  alignas(kBufferAlignment) std::array<float, 2> input{2, 3};
  alignas(kBufferAlignment) std::array<float, 2> output{};
  const std::array<void*, 1> inputs{input.data()};
  const std::array<void*, 1> outputs{output.data()};
  executor->compile(std::move(g).finish(), {})->run({inputs, outputs});
  EXPECT_EQ(output, (std::array<float, 2>{6, 12}));
}

}  // namespace
}  // namespace torch_ort::runtime::ort
