#pragma once

// An Aten node with no body (aten_call.h) is a call that only PyTorch's kernel computes, such as an
// FFT. Graphs have no complex dtypes, so a complex tensor is a real value with a last axis of 2,
// and a complex number is a list of its two parts.

#include <exception>
#include <map>
#include <mutex>
#include <thread>

#include "runtime/graph/aten_call.h"

namespace torch_ort::graph {

// Where a kernel leaves its exception, so that the rest of the plan can finish. Several threads may
// run one plan, and each finds the exception of its own latest run.
struct KernelError {
  // Null for a run that raised nothing.
  void leave(std::exception_ptr exception);
  std::exception_ptr take();

  // In the copy of a Check that describes one failure.
  std::exception_ptr raised;

 private:
  std::mutex mutex_;
  std::map<std::thread::id, std::exception_ptr> by_thread_;
};

// What a kernel knows of a tensor, and a graph's value does not say.
struct TensorForm {
  bool is_complex = false;
  bool is_conj = false;
  bool is_on_host = false;  // a 0-dim cpu tensor among those of a GPU
  // The tensor is dense, with its axes in this order from the outermost. For an operand it may be
  // empty, and then any strides will do.
  Ints order;
};

struct KernelCall : AtenCall {
  std::vector<TensorForm> operands;  // one for each tensor among the arguments
  std::vector<TensorForm> results;
};

// `arguments` are those of the op's schema, and then the seed and the offset of an op that has a
// generator. A tensor that the op writes is among the results, and is None as an argument unless
// the op also reads it. Some result must have elements.
//
// If the kernel `can_fail`, it gets a check of the graph, and gives zeros when it raises. Otherwise
// its exception ends the run.
Values add_kernel_call(Builder& g, KernelCall call, const std::vector<Argument>& arguments,
                       const TensorTypes& results, bool can_fail);

// Null for any other node. The node and its Extras are the results that have elements, each as a
// vector in the order of its memory.
inline const KernelCall* kernel_call_of(const Node& node) {
  const bool is_kernel_call = node.op == Op::Aten && node.call->body == nullptr;
  return is_kernel_call ? static_cast<const KernelCall*>(node.call.get()) : nullptr;
}

// Whether a kernel can fail one of the graph's checks. No Guard stands for such a check.
bool has_kernel_checks(const Graph& graph);

// A graph that ONNX can express. The operands of each kernel call become further outputs, and its
// results further inputs.
Graph without_kernel_calls(const Graph& graph);

}  // namespace torch_ort::graph
