#include <ATen/TensorOperators.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "backend/checkpoint.h"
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

TEST_P(DeviceTest, SavesAndLoadsACheckpoint) {
  const std::string path = testing::TempDir() + "torch_ort_" + std::to_string(getpid()) + ".ckpt";
  const at::Tensor weight = at::rand({3, 4});
  const torch_ort::Checkpoint saved{
      {{"trainable/w", (weight.to(device) * 2).t()}, {"frozen/empty", at::rand({0}).to(at::kHalf)}},
      {{"step", int64_t{7}}, {"rate", 0.1}, {"name", "run"}}};
  torch_ort::save_checkpoint(path, saved);
  const auto [tensors, properties] = torch_ort::load_checkpoint(path);
  EXPECT_TRUE(tensors.at("trainable/w").equal(weight.t() * 2));
  EXPECT_EQ(tensors.at("frozen/empty").scalar_type(), at::kHalf);
  EXPECT_EQ(properties, saved.properties);
  EXPECT_THROW(torch_ort::load_checkpoint_to_model(path, "not a model"), std::invalid_argument);

  for (auto size = std::filesystem::file_size(path); size-- > 0;) {
    std::filesystem::resize_file(path, size);
    EXPECT_THROW(torch_ort::load_checkpoint(path), std::invalid_argument);
  }
  std::filesystem::remove(path);
  EXPECT_THROW(torch_ort::load_checkpoint(path), std::system_error);
}

INSTANTIATE_TEST_SUITE_P(Executors, DeviceTest, testing::Values("cpu", "cuda-host"));

}  // namespace
