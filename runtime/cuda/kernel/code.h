#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/cuda/kernel/schedule.h"

namespace torch_ort::runtime::cuda {

// Eight bytes of a kernel's parameters: a number, or an address that many bytes into a buffer.
struct Word {
  std::optional<plan::BufferId> buffer;
  graph::Dim value;
};

// The code for one body. Its text holds no sizes: those are among the words.
struct KernelCode {
  std::string name;
  std::string source;  // defines `Args`, and `run(const Args&, unsigned block)`
  std::vector<Word> words;
  Grid grid;
};

// For profiles: its family, and a hash of its source.
std::string kernel_name(std::string_view family, const std::string& source);

}  // namespace torch_ort::runtime::cuda
