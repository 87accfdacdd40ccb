#include "runtime/ort/session.h"

#include <algorithm>

namespace torch_ort::runtime::ort {

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) pointers.push_back(text.c_str());
  return pointers;
}

Session::Session(OrtEnv& env, const OrtSessionOptions& options, const graph::SessionModel& model,
                 std::vector<Owned<OrtValue>> initializers)
    : initializers_(std::move(initializers)),
      session_(create<OrtSession>(api().CreateSessionFromArray, &env, model.bytes.data(),
                                  model.bytes.size(), &options)),
      input_names_(model.input_names),
      output_names_(model.output_names),
      input_pointers_(c_strings(input_names_)),
      output_pointers_(c_strings(output_names_)) {}

void Session::run(const std::vector<OrtValue*>& inputs, std::vector<OrtValue*>& outputs) {
  check(api().Run(session_.get(), nullptr, input_pointers_.data(), inputs.data(), inputs.size(),
                  output_pointers_.data(), outputs.size(), outputs.data()));
}

void Session::end_profile() {
  OrtAllocator* allocator = nullptr;
  char* path = nullptr;
  check(api().GetAllocatorWithDefaultOptions(&allocator));
  check(api().SessionEndProfiling(session_.get(), allocator, &path));
  allocator->Free(allocator, path);
}

SessionCall::SessionCall(const graph::Graph& graph,
                         std::vector<graph::SessionModel::SizeInput> sizes,
                         const std::vector<size_t>& frozen)
    : sizes_(std::move(sizes)) {
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (!std::ranges::binary_search(frozen, i))
      inputs_.emplace_back(i, graph[graph.inputs[i]].type);
  }
  for (const graph::ValueId id : graph.scalars) scalars_.emplace_back(graph[id].type);
  for (const graph::ValueId id : graph.outputs) outputs_.emplace_back(graph[id].type);
  for (const auto& [values, is_scalar] : sizes_) {
    const Port port(graph::DType::Int64,
                    is_scalar ? graph::Ints{} : graph::Ints{std::ssize(values)});
    size_values_.push_back(port.wrap(values.data()));
  }
}

void SessionCall::run(Session& session, const Bindings& bindings) const {
  std::vector<Owned<OrtValue>> owned;
  const auto wrap = [&](const Port& port, const void* data) {
    return owned.emplace_back(port.wrap(data)).get();
  };
  std::vector<OrtValue*> inputs;
  inputs.reserve(inputs_.size() + scalars_.size() + size_values_.size());
  for (const auto& [index, port] : inputs_) inputs.push_back(wrap(port, bindings.inputs[index]));
  for (size_t i = 0; i < scalars_.size(); ++i)
    inputs.push_back(wrap(scalars_[i], &bindings.scalars[i]));
  for (const auto& value : size_values_) inputs.push_back(value.get());

  std::vector<OrtValue*> outputs;
  outputs.reserve(outputs_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const bool is_status = i == bindings.outputs.size();
    outputs.push_back(wrap(outputs_[i], is_status ? bindings.status : bindings.outputs[i]));
  }
  session.run(inputs, outputs);
}

}  // namespace torch_ort::runtime::ort
