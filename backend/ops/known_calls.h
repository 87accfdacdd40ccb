#pragma once

// Programs repeat their calls, and checking one takes longer than recording it. So each thread
// remembers what the checks made of its latest calls.

#include <c10/util/SmallVector.h>

#include <vector>

#include "aten_ops/operator.h"

namespace torch_ort::backend {

// A call that was found to be lowerable.
struct KnownCall {
  struct Result {
    at::ScalarType dtype;
    at::DimVector sizes;
    at::DimVector strides;  // empty if it is contiguous
  };

  c10::DeviceIndex device = 0;
  c10::SmallVector<Result, 1> results;  // the new tensors, of which an op in place has none
};

// All that the checks of a call can depend on: its arguments apart from the elements of tensors on
// the device, and the settings of the moment.
class Signature {
 public:
  Signature(const aten_ops::EntryPoint& entry, aten_ops::Arguments arguments,
            graph::MathSettings settings);

  // Null for a new call. It is valid until this thread remembers another.
  const KnownCall* recall() const;
  void remember(KnownCall call) const;

 private:
  bool add(const c10::IValue& argument, bool is_in_list);
  bool add(const at::Tensor& tensor, bool is_in_list);
  size_t place() const;

  c10::SmallVector<int64_t, 96> words_;  // empty if the call has more to it than they can say
  bool writes_first_;
  const void* written_ = nullptr;
};

}  // namespace torch_ort::backend
