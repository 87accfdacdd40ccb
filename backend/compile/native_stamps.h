#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace torch_ort::backend {

// Gives the cpu or cuda tensors that come as one input a stamp, which changes when their contents
// do.
//
// A tensor's version is not enough: fused optimizers, batch norm, collectives and writes through
// `.data` leave it as it is. So from the first use on, every op that writes memory is watched.
class NativeStamp {
 public:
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

    bool operator==(const State&) const = default;
  };

  State last_;
  uint64_t stamp_ = 0;
};

}  // namespace torch_ort::backend
