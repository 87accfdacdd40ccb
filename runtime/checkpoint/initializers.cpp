#include "runtime/checkpoint/initializers.h"

#include <fmt/ranges.h>
#include <onnx-ml.pb.h>

#include <algorithm>
#include <climits>

namespace torch_ort::checkpoint {
namespace {

using onnx::TensorProto;

std::string describe(int32_t data_type, const auto& shape) {
  return fmt::format("{} [{}]", TensorProto::DataType_Name(data_type), fmt::join(shape, ", "));
}

void replace(TensorProto& tensor, const Reader& reader, const Entry& entry) {
  if (tensor.data_type() != entry.data_type || !std::ranges::equal(tensor.dims(), entry.shape)) {
    throw std::invalid_argument(fmt::format("'{}' is {} in the checkpoint, but {} in the model",
                                            tensor.name(), describe(entry.data_type, entry.shape),
                                            describe(tensor.data_type(), tensor.dims())));
  }
  TensorProto replaced;
  replaced.set_name(tensor.name());
  replaced.set_data_type(entry.data_type);
  *replaced.mutable_dims() = tensor.dims();
  replaced.mutable_raw_data()->resize(reader.size_of(entry.name));
  reader.read(entry.name, replaced.mutable_raw_data()->data());
  tensor = std::move(replaced);
}

}  // namespace

std::string replace_initializers(const Reader& reader, std::string_view model) {
  onnx::ModelProto proto;
  if (model.size() > INT_MAX ||
      !proto.ParseFromArray(model.data(), static_cast<int>(model.size())) || !proto.has_graph()) {
    throw std::invalid_argument("the model is not ONNX, or it is truncated");
  }
  std::map<std::string, TensorProto*> initializers;
  for (TensorProto& tensor : *proto.mutable_graph()->mutable_initializer()) {
    initializers.emplace(tensor.name(), &tensor);
  }
  for (const Entry& entry : reader.index().entries) {
    if (!entry.name.starts_with("trainable/") && !entry.name.starts_with("frozen/")) continue;
    const std::string name = entry.name.substr(entry.name.find('/') + 1);
    if (!initializers.contains(name)) {
      throw std::invalid_argument(fmt::format("the model has no initializer named '{}'", name));
    }
    replace(*initializers.at(name), reader, entry);
  }
  if (proto.ByteSizeLong() > INT_MAX) {
    throw std::invalid_argument("the weights exceed the 2 GB that one ONNX file can hold");
  }
  return proto.SerializeAsString();
}

}  // namespace torch_ort::checkpoint
