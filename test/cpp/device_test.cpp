#include <ATen/TensorOperators.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

#include "backend/torch_ort.h"

namespace {

class DeviceTest : public testing::TestWithParam<const char*> {
 protected:
  DeviceTest() {
    torch_ort::set_onnxruntime_library(ONNXRUNTIME_LIBRARY);
    torch_ort::claim();
    device = at::Device(GetParam() == std::string("cpu") ? "ort:0" : "ort:1");
    torch_ort::set_device(device.index(), GetParam());
    torch_ort::reset_stats();
  }

  at::Device device = at::kCPU;
};

TEST_P(DeviceTest, ComputesOneGraph) {
  const at::Tensor a = at::rand({5, 12});
  const at::Tensor b = at::rand({5, 12});
  const at::Tensor c = at::rand({12}) + 1;
  const at::Tensor result = ((a.to(device) + b.to(device)) / c.to(device)).argmax(-1);
  EXPECT_EQ(result.device(), device);
  EXPECT_TRUE(result.cpu().equal(((a + b) / c).argmax(-1)));
  EXPECT_EQ(torch_ort::executor(device.index()), GetParam());
  EXPECT_EQ(torch_ort::stats().counters.at("graphs_run"), 1);
  EXPECT_TRUE(torch_ort::stats().fallbacks.empty());
}

TEST_P(DeviceTest, ViewsSeeWrites) {
  const at::Tensor host = at::rand({4, 4});
  const at::Tensor moved = host.to(device);
  for (const at::Tensor& x : {host, moved}) x.select(1, 2).mul_(3);
  EXPECT_TRUE(at::allclose(moved.matmul(moved.t()).cpu(), host.matmul(host.t())));
}

TEST_P(DeviceTest, BadShapesThrowAtTheCall) {
  EXPECT_THROW(at::rand({2}).to(device) + at::rand({3}).to(device), c10::Error);
}

INSTANTIATE_TEST_SUITE_P(Executors, DeviceTest, testing::Values("cpu", "cuda-host"));

}  // namespace
