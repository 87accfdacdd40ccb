// What surrounds an op when it is called, and what its kernels then run under: PyTorch's settings,
// and the current stream. cuda-host takes the paths that a GPU does, so the CPU is given streams.

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/linalg_matrix_exp.h>
#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <gtest/gtest.h>

#include <set>

#include "backend/torch_ort.h"

namespace {

using at::Float32Backend;
using at::Float32Op;
using at::Float32Precision;

// Calls a function whenever PyTorch runs one of these ops on plain memory.
class Watch {
 public:
  Watch(std::set<std::string> ops, std::function<void()> on_call)
      : ops_(std::move(ops)),
        on_call_(std::move(on_call)),
        handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(notice).needsInputs(true))) {
    active = this;
  }

  ~Watch() { at::removeCallback(handle_); }

 private:
  static std::unique_ptr<at::ObserverContext> notice(const at::RecordFunction& call) {
    const bool is_native = std::ranges::none_of(call.inputs(), [](const c10::IValue& x) {
      return x.isTensor() && x.toTensor().defined() && x.toTensor().is_privateuseone();
    });
    if (is_native && active->ops_.contains(call.name())) active->on_call_();
    return nullptr;
  }

  static inline Watch* active = nullptr;
  std::set<std::string> ops_;
  std::function<void()> on_call_;
  at::CallbackHandle handle_;
};

at::Device emulated_gpu() {
  torch_ort::claim();
  torch_ort::set_device(1, "cuda-host");
  return {"ort:1"};
}

class SettingsTest : public testing::Test {
 protected:
  ~SettingsTest() override {
    aten.setDeterministicAlgorithms(false, false);
    set(Float32Op::MATMUL, Float32Precision::NONE);
    set(Float32Op::CONV, Float32Precision::TF32);
    set(Float32Op::ALL, Float32Precision::NONE);
  }

  void set(Float32Op op, Float32Precision precision) {
    aten.setFloat32Precision(Float32Backend::CUDA, op, precision);
  }

  bool is_tf32(Float32Op op) const {
    return aten.float32Precision(Float32Backend::CUDA, op) == Float32Precision::TF32;
  }

  at::Context& aten = at::globalContext();
  at::Device device = emulated_gpu();
  std::vector<bool> seen;
};

TEST_F(SettingsTest, EqualProductsInOneGraphKeepTheirOwnPrecision) {
  const at::Tensor x = at::ones({8, 8}).to(device);
  const Watch watch({"aten::mm"}, [&] { seen.push_back(is_tf32(Float32Op::MATMUL)); });
  torch_ort::reset_stats();
  for (int run = 0; run < 8; ++run) {  // the later ones are replays
    set(Float32Op::MATMUL, Float32Precision::TF32);
    const at::Tensor fast = x.mm(x);
    set(Float32Op::MATMUL, Float32Precision::IEEE);
    const at::Tensor total = (fast + x.mm(x)).sum();
    set(Float32Op::MATMUL, run % 2 == 0 ? Float32Precision::TF32 : Float32Precision::IEEE);
    EXPECT_EQ(total.item<float>(), 1024);
    EXPECT_EQ(std::exchange(seen, {}), (std::vector{true, false}));
    EXPECT_EQ(is_tf32(Float32Op::MATMUL), run % 2 == 0);
  }
  EXPECT_EQ(torch_ort::stats().counters.at("graphs_run"), 8);
  EXPECT_EQ(torch_ort::stats().counters.at("graphs_lowered"), 1);
}

TEST_F(SettingsTest, AConvolutionKeepsItsPrecision) {
  const at::Tensor x = at::ones({1, 1, 3, 3}).to(device);
  const Watch watch({"aten::convolution"}, [&] { seen.push_back(is_tf32(Float32Op::CONV)); });
  set(Float32Op::CONV, Float32Precision::IEEE);
  const at::Tensor result = at::conv2d(x, x);
  set(Float32Op::CONV, Float32Precision::TF32);
  EXPECT_EQ(result.item<float>(), 9);
  EXPECT_EQ(seen, std::vector{false});
}

TEST_F(SettingsTest, AnUnsetPrecisionStillFollowsTheBackends) {
  const at::Tensor x = at::ones({8, 8}).to(device);
  const at::Tensor exact = x.mm(x);
  set(Float32Op::ALL, Float32Precision::TF32);
  exact.cpu();
  EXPECT_TRUE(is_tf32(Float32Op::MATMUL));
  set(Float32Op::ALL, Float32Precision::IEEE);
  EXPECT_FALSE(is_tf32(Float32Op::MATMUL));
}

// Under that setting, CUDA's scatter_add sorts its indices and uses no atomic addition.
TEST_F(SettingsTest, AnEmbeddingsGradientStaysDeterministic) {
  const at::Tensor rows = (at::arange(6) % 2).to(device);
  const at::Tensor grad = at::ones({6, 4}).to(device);
  const Watch watch({"aten::scatter_add"}, [&] { seen.push_back(aten.deterministicAlgorithms()); });
  for (const bool is_deterministic : {true, false}) {
    aten.setDeterministicAlgorithms(is_deterministic, false);
    const at::Tensor gradient = at::embedding_dense_backward(grad, rows, 2, -1, false);
    aten.setDeterministicAlgorithms(!is_deterministic, false);
    EXPECT_TRUE(gradient.cpu().equal(at::ones({2, 4}) * 3));
    EXPECT_EQ(aten.deterministicAlgorithms(), !is_deterministic);
  }
  EXPECT_EQ(seen, (std::vector{true, false}));
}

// Each stream knows which pieces of work are sure to be done before its next one starts.
class Streams final : public c10::impl::DeviceGuardImplInterface {
 public:
  using Done = std::set<int>;

  Streams() { c10::impl::DeviceGuardImplRegistrar{c10::kCPU, this}; }
  ~Streams() override { c10::impl::DeviceGuardImplRegistrar{c10::kCPU, original_}; }

  // Puts a piece of work on the current stream. Returns whether it follows all the earlier ones.
  bool issue() {
    const bool is_ordered = std::ssize(done_[current]) == issued_;
    done_[current].insert(issued_++);
    return is_ordered;
  }

  c10::DeviceType type() const override { return c10::kCPU; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return c10::kCPU; }
  c10::Device getDevice() const override { return c10::kCPU; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(c10::Device /*device*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, c10::kCPU, current);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, c10::kCPU, std::exchange(current, stream.id()));
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = new Done(done_[stream.id()]);
  }
  void block(void* event, const c10::Stream& stream) const override {
    const Done& earlier = *static_cast<Done*>(event);
    done_[stream.id()].insert(earlier.begin(), earlier.end());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Done*>(event);
  }

  mutable c10::StreamId current = 0;

 private:
  const DeviceGuardImplInterface* original_ = c10::impl::getDeviceGuardImpl(c10::kCPU);
  mutable std::map<c10::StreamId, Done> done_;
  int issued_ = 0;
};

TEST(StreamsTest, AllWorkIsOrderedAndOnTheDefaultStream) {
  const at::Device device = emulated_gpu();
  const at::Tensor host = at::ones({8, 8});  // a thinner product would be no library call
  at::Tensor x;
  const std::vector<std::pair<const char*, std::function<void()>>> actions{
      {"an upload", [&] { x = host.to(device); }},
      {"a download", [&] { x.cpu(); }},
      {"a graph", [&] { x = x.mm(x) / 64, torch_ort::synchronize(device.index()); }},
      {"a number", [&] { x[0][0].item<float>(); }},
      {"a fallback", [&] { x = at::linalg_matrix_exp(x); }},
      {"a checked graph", [&] { x.index_select(0, at::arange(2).to(device)).cpu(); }},
      {"a resize", [&] { x.resize_({16, 16}); }},
  };
  Streams streams;
  int calls = 0;
  const Watch watch(
      {"aten::copy_", "aten::mm", "aten::_local_scalar_dense", "aten::linalg_matrix_exp"}, [&] {
        ++calls;
        EXPECT_EQ(streams.current, 0);
        EXPECT_TRUE(streams.issue());
      });
  c10::StreamId users = 0;
  for (const auto& [name, action] : actions) {
    SCOPED_TRACE(name);
    streams.current = ++users;
    streams.issue();  // work of the user's, on a stream that has waited for nothing
    calls = 0;
    action();
    EXPECT_GT(calls, 0);
    EXPECT_EQ(streams.current, users);
    // A tensor from to_native() shows what the device has written.
    torch_ort::to_native(x);
    EXPECT_TRUE(streams.issue());
    torch_ort::to_native(x);  // so that the default stream has seen that last piece too
  }
}

}  // namespace
