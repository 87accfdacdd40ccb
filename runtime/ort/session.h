#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/executor.h"
#include "runtime/graph/serialize.h"
#include "runtime/ort/api.h"

namespace torch_ort::runtime::ort {

// The type of an input or output, in the form that the C API takes.
struct Port {
  Port(graph::DType dtype, graph::Ints dims)
      : shape(std::move(dims)),
        element(static_cast<ONNXTensorElementDataType>(graph::info(dtype).onnx_code)),
        bytes(graph::byte_count({dtype, graph::to_shape(shape)})) {}

  explicit Port(const graph::TensorType& type) : Port(type.dtype, graph::to_ints(type.shape)) {}

  Owned<OrtValue> wrap(const void* data) const {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): inputs are not written
    void* address = const_cast<void*>(data);
    return create<OrtValue>(api().CreateTensorWithDataAsOrtValue, &cpu_memory(), address, bytes,
                            shape.data(), shape.size(), element);
  }

  graph::Ints shape;
  ONNXTensorElementDataType element;
  size_t bytes;
};

class Session {
 public:
  // `initializers` are those that the options refer to.
  Session(OrtEnv& env, const OrtSessionOptions& options, const graph::SessionModel& model,
          std::vector<Owned<OrtValue>> initializers);

  void run(const std::vector<OrtValue*>& inputs, std::vector<OrtValue*>& outputs);
  void end_profile();

 private:
  std::vector<Owned<OrtValue>> initializers_;
  Owned<OrtSession> session_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
  std::vector<const char*> input_pointers_;
  std::vector<const char*> output_pointers_;
};

// How to call a session at the sizes of one graph.
class SessionCall {
 public:
  SessionCall(const graph::Graph& graph, std::vector<graph::SessionModel::SizeInput> sizes,
              const std::vector<size_t>& frozen);

  void run(Session& session, const Bindings& bindings) const;

 private:
  std::vector<std::pair<size_t, Port>> inputs_;
  std::vector<Port> scalars_;
  std::vector<Port> outputs_;
  std::vector<graph::SessionModel::SizeInput> sizes_;
  std::vector<Owned<OrtValue>> size_values_;
};

std::vector<const char*> c_strings(const std::vector<std::string>& strings);

}  // namespace torch_ort::runtime::ort
