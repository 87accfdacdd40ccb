#pragma once

// From a graph of composites to the nodes and weights of an ONNX file.

#include "backend/export/folding.h"
#include "runtime/export/file_writer.h"

namespace torch_ort::backend {

struct ModelOptions {
  int64_t opset;
  // A model for inference has ONNX's own ops for whole layers. Any other has the rules' nodes
  // wherever they can be had, so that it can be trained on.
  bool is_for_inference;
};

// Folding adds to `inputs`, and each of these then gets a name of its own. It throws
// runtime::exporting::Refusal for an op that the file cannot have.
runtime::exporting::WrittenGraph write_model(graph::Graph graph, std::vector<ModelInput>& inputs,
                                             runtime::exporting::Interface interface,
                                             ModelOptions options);

}  // namespace torch_ort::backend
