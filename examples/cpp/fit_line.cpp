// Fits a line on the "ort" device, saves it in a checkpoint, and reads that back.

#include <ATen/TensorOperators.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/zeros.h>
#include <torch_ort/checkpoint.h>
#include <torch_ort/torch_ort.h>

#include <iomanip>
#include <iostream>

int main(int count, char** arguments) try {
  const std::filesystem::path path = count > 1 ? arguments[1] : "line.ckpt";
  torch_ort::set_onnxruntime_library(ONNXRUNTIME_LIBRARY);
  torch_ort::claim();

  const at::Device device("ort");
  const at::Tensor x = at::linspace(-1, 1, 32).to(device);
  const at::Tensor y = 3 * x;
  const at::Tensor slope = at::zeros({}, device).requires_grad_();
  constexpr int64_t kSteps = 100;
  for (int64_t step = 0; step < kSteps; ++step) {
    (slope * x - y).square().mean().backward();
    slope.detach().sub_(slope.grad(), 0.5);
    slope.mutable_grad().reset();
  }

  torch_ort::save_checkpoint(path, {{{"trainable/slope", slope}}, {{"steps", kSteps}}});
  const auto [tensors, properties] = torch_ort::load_checkpoint(path);
  std::cout << "slope " << std::fixed << std::setprecision(2)
            << tensors.at("trainable/slope").item<double>() << " after "
            << std::get<int64_t>(properties.at("steps")) << " steps, with "
            << torch_ort::stats().fallbacks.size() << " fallbacks\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
