#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

#include "backend/lazy/arguments.h"

namespace torch_ort::backend {

// Whether the op table's `when` column, and the graph's dtypes, allow these arguments.
bool is_lowerable(const aten_ops::Operator& op, aten_ops::Arguments arguments);

// Whether no two elements of the tensor share an address, so that a graph can write it.
bool has_distinct_elements(const at::Tensor& tensor);

// Appends a call, whose results are set up, to the device's tape. Returns false if a trace cannot
// express it.
bool record_call(const aten_ops::Operator& op, aten_ops::Arguments arguments,
                 at::TensorList results, graph::MathSettings settings, c10::DeviceIndex device);

// Has PyTorch's cpu or cuda kernel compute the call, and counts that. The kernel becomes a step of
// a plan if it can (kernel_steps.h), and otherwise runs now on the memory of the "ort" arguments.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// The first "ort" device among the arguments, or the current one, and whether any tensor is
// somewhere else.
std::pair<c10::Device, bool> survey_devices(aten_ops::Arguments arguments);

// The device of a call. As on CUDA, 0-dim tensors that are only read and indices may be on the CPU;
// the indices are moved.
c10::Device settle_device(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

}  // namespace torch_ort::backend
