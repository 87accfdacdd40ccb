#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/cuda/device/driver.h"
#include "runtime/cuda/kernel/body.h"

namespace torch_ort::runtime::cuda {

// Eight bytes of a kernel's parameters: a number, or an address that many bytes into a buffer.
struct Word {
  std::optional<BufferId> buffer;
  int64_t value = 0;
};

// The code for one body. Its text holds no sizes: those are among the words.
struct KernelPart {
  std::string name;    // for profiles: its family, and a hash of its source
  std::string source;  // defines `Args`, and `run(const Args&, unsigned block)`
  std::vector<Word> words;
  Geometry geometry;
  int64_t bytes = 0;  // that it loads and stores, with each element counted once
  std::vector<BufferId> reads;
  std::vector<BufferId> writes;
  // The pairs of a buffer that is read and one that is written which must not be the same memory.
  std::set<std::pair<BufferId, BufferId>> crossing;
};

// A failed check sets its int32 in the `status` buffer.
KernelPart generate(const Body& body, BufferId status);

}  // namespace torch_ort::runtime::cuda
