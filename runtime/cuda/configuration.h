#pragma once

#include <c10/core/Allocator.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "runtime/cuda/runner.h"

namespace torch_ort::runtime::cuda {

// Choices that give the same answers either way, and between which only a GPU can decide.
struct Choices {
  bool updates_replays = true;
  bool generates_thin_products = true;
  bool freezes_weights = true;
  bool fuses_epilogues = false;
  bool writes_results_directly = false;
  bool attends_by_cudnn = false;
  bool recurs_by_cudnn = true;
};

// What tells the executor on a GPU from its emulation on the host, and from a dry run.
struct Configuration {
  std::unique_ptr<Driver> driver;
  std::vector<Compiler> compilers;  // as KernelCache takes them
  std::filesystem::path cache_dir;
  c10::Device memory = c10::kCPU;
  c10::Allocator* allocator = c10::GetAllocator(memory.type());  // of the scratch memory
  bool captures = true;
  Choices choices;
  decltype(&run_steps) issue_steps = run_steps;
};

}  // namespace torch_ort::runtime::cuda
