#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace torch_ort::backend {

// Gives the cpu or cuda tensors that come as one input a stamp, which changes when their contents
// do.
//
// A tensor's version is not enough: fused optimizers, batch norm, collectives and writes through
// `.data` leave it as it is. So from the first use on, every op that writes memory is watched.
// Writes that are no ops, as from NumPy or another process, are looked for in a sample of a cpu
// tensor's elements, and memory that another process can write gets no stamp.
class NativeStamp {
 public:
  // 0 if it can have none.
  uint64_t of(const at::Tensor& tensor);
  // For a write that is no op.
  static void note_change(const at::Tensor& tensor);

 private:
  struct State {
    uint64_t storage_stamp = 0;
    int64_t version = 0;  // which compiled code moves without calling an op
    const void* address = nullptr;
    at::DimVector sizes;
    at::DimVector strides;
    uint64_t sample = 0;

    bool operator==(const State&) const = default;
  };

  State last_;
  uint64_t stamp_ = 0;
  std::optional<bool> is_shared_;  // found out when a state comes a second time
};

}  // namespace torch_ort::backend
