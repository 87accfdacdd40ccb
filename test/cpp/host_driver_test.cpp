// The emulation must refuse what a GPU would.

#include <gtest/gtest.h>

#include "runtime/cuda/device/kernel_cache.h"

namespace torch_ort::runtime::cuda {
namespace {

class HostDriverTest : public testing::Test {
 protected:
  void launch(const std::string& body, const Geometry& geometry) {
    const std::string source =
        "struct Args { float* data; };\n"
        "DEVICE void run(const Args& a, unsigned block) {" +
        body + "}\nKERNEL(test, Args)\n";
    const auto address = reinterpret_cast<int64_t>(data.data());
    cache.get({source})[0]->launch(geometry, {&address, 1});
  }

  alignas(16) std::array<float, 256> data{};
  std::unique_ptr<Driver> driver = make_host_driver();
  KernelCache cache{*driver, {host_compiler()}, testing::TempDir() + "torch_ort_test_kernels"};
};

TEST_F(HostDriverTest, RunsBarriersAndShuffles) {
  launch("a.data[threadIdx.x] = combine_along_x<ReduceSum>(float(threadIdx.x));", {1, 128, 1, 512});
  EXPECT_EQ(data[0], 127 * 64);
  EXPECT_EQ(data[127], 127 * 64);
}

TEST_F(HostDriverTest, RefusesMisalignedVectors) {
  const std::string body = "a.data[0] = load<4>(a.data + threadIdx.x).lanes[0];";
  EXPECT_NO_THROW(launch(body, {1, 1, 1, 0}));
  EXPECT_THROW(launch(body, {1, 2, 1, 0}), std::logic_error);
}

TEST_F(HostDriverTest, RefusesLaunchesPastTheLimits) {
  EXPECT_NO_THROW(launch("", {1, 1024, 1, 0}));
  for (const Geometry& geometry : {Geometry{int64_t{1} << 31, 1, 1, 0}, Geometry{0, 1, 1, 0},
                                   Geometry{1, 64, 32, 16}, Geometry{1, 32, 1, 50000}}) {
    EXPECT_THROW(launch("", geometry), std::logic_error);
  }
}

TEST_F(HostDriverTest, RefusesABarrierThatSomeThreadsSkip) {
  EXPECT_THROW(launch("if (threadIdx.x < 32) __syncthreads();", {1, 64, 1, 16}), std::logic_error);
}

TEST_F(HostDriverTest, RefusesWritesPastSharedMemory) {
  EXPECT_THROW(launch("combine_along_x<ReduceSum>(1.0);", {1, 64, 1, 8}), std::logic_error);
}

}  // namespace
}  // namespace torch_ort::runtime::cuda
