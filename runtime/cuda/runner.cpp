#include "runtime/cuda/runner.h"

namespace torch_ort::runtime::cuda {

void evaluate_words(const Launch& launch, const Pass& pass, std::vector<int64_t>& parameters) {
  for (const auto& [buffer, value] : launch.words) {
    parameters.push_back((buffer ? pass.addresses[*buffer] : 0) + value.evaluate(pass.sizes));
  }
}

void run_steps(const KernelPlan& plan, const Kernels& kernels, const Piece& piece, Pass& pass) {
  run::Stepper stepper(plan, pass);
  std::vector<int64_t> parameters;
  auto launch = plan.launches.begin() + static_cast<std::ptrdiff_t>(piece.first_launch);
  for (size_t step = piece.first_step; step < piece.end_step; ++step) {
    stepper.begin(step);
    if (const auto* call = std::get_if<plan::LibraryCall>(&plan.steps[step])) {
      stepper.call(*call);
    } else {
      parameters.clear();
      evaluate_words(*launch, pass, parameters);
      kernels[launch->kernel]->launch(launch->grid.evaluate(pass.sizes), parameters);
      ++launch;
    }
    stepper.end(step);
  }
}

}  // namespace torch_ort::runtime::cuda
