// A small network on the "ort" device, which tells whether a point is in the unit circle.
//
//   classifier train circle.ckpt        trains it, and saves its weights
//   classifier run circle.ckpt < points loads them, and reads a point's x and y from each line

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch_ort/checkpoint.h>
#include <torch_ort/torch_ort.h>

#include <iostream>

namespace {

namespace nn = torch::nn;

void train(nn::Sequential& network, const std::filesystem::path& path) {
  torch::optim::Adam optimizer(network->parameters(), torch::optim::AdamOptions(0.02));
  for (int step = 0; step <= 300; ++step) {
    const torch::Tensor points = torch::randn({256, 2}).to("ort");
    const torch::Tensor is_inside = points.square().sum(1).lt(1).to(torch::kLong);
    const torch::Tensor loss = torch::cross_entropy_loss(network->forward(points), is_inside);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step % 100 == 0) std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
  }

  torch_ort::Checkpoint checkpoint;
  for (const auto& weight : network->named_parameters()) {
    checkpoint.tensors["trainable/" + weight.key()] = weight.value();
  }
  torch_ort::save_checkpoint(path, checkpoint);
  std::cout << "saved, with " << torch_ort::stats().fallbacks.size() << " fallbacks\n";
}

void run(nn::Sequential& network, const std::filesystem::path& path) {
  const torch::NoGradGuard no_grad;
  const torch_ort::Checkpoint checkpoint = torch_ort::load_checkpoint(path);
  for (const auto& weight : network->named_parameters()) {
    const auto saved = checkpoint.tensors.find("trainable/" + weight.key());
    if (saved == checkpoint.tensors.end() || !saved->second.is_same_size(weight.value())) {
      throw std::invalid_argument(
          c10::str(path, " has no weight ", weight.key(), " of shape ", weight.value().sizes()));
    }
    weight.value().copy_(saved->second);
  }

  for (float x = 0, y = 0; !(std::cin >> std::ws).eof();) {
    if (!(std::cin >> x >> y)) throw std::invalid_argument("A point is two numbers.");
    const torch::Tensor chances = network->forward(torch::tensor({x, y}).to("ort")).softmax(0);
    std::cout << "inside with probability " << chances[1].item<float>() << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string command = count == 3 ? arguments[1] : "";
  if (command != "train" && command != "run") {
    throw std::invalid_argument("usage: classifier train|run CHECKPOINT");
  }
  torch_ort::set_onnxruntime_library(ONNXRUNTIME_LIBRARY);
  torch_ort::claim();

  torch::manual_seed(0);
  nn::Sequential network(nn::Linear(2, 32), nn::ReLU(), nn::Linear(32, 2));
  network->to(torch::Device("ort"));
  (command == "train" ? train : run)(network, arguments[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
