#include "runtime/ort/executor.h"

#include <mutex>
#include <utility>

#include "runtime/counters.h"
#include "runtime/graph/serialize.h"
#include "runtime/lru_cache.h"
#include "runtime/ort/api.h"
#include "runtime/ort/custom_ops.h"
#include "runtime/ort/donation.h"
#include "runtime/ort/fusion.h"
#include "runtime/ort/legalize.h"

namespace torch_ort::runtime::ort {
namespace {

using graph::DType;
using graph::Ints;

constexpr size_t kCachedSessions = 256;

// Rewrites that change results: they drop lossy casts, let padding take part in MaxPool, and undo
// the order of Where's branches that legalize.cpp chose.
constexpr const char* kUnsoundOptimizers = "CastChainElimination;Pad_Fusion;NotWhereFusion";

// The type of an input or output, in the form that the C API takes.
struct Port {
  Port(DType dtype, Ints dims)
      : shape(std::move(dims)),
        element(static_cast<ONNXTensorElementDataType>(graph::info(dtype).onnx_code)),
        bytes(graph::byte_count({dtype, graph::to_shape(shape)})) {}

  Owned<OrtValue> wrap(const void* data) const {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): inputs are not written
    void* address = const_cast<void*>(data);
    return create<OrtValue>(api().CreateTensorWithDataAsOrtValue, &cpu_memory(), address, bytes,
                            shape.data(), shape.size(), element);
  }

  Ints shape;
  ONNXTensorElementDataType element;
  size_t bytes;
};

std::vector<Port> ports_of(const graph::Graph& graph, const std::vector<graph::ValueId>& ids) {
  std::vector<Port> ports;
  ports.reserve(ids.size());
  for (const graph::ValueId id : ids) {
    ports.emplace_back(graph[id].type.dtype, graph::to_ints(graph[id].type.shape));
  }
  return ports;
}

std::vector<const char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) pointers.push_back(text.c_str());
  return pointers;
}

class Session {
 public:
  Session(OrtEnv& env, const OrtSessionOptions& options, const graph::SizeFreeModel& model)
      : session_(create<OrtSession>(api().CreateSessionFromArray, &env, model.bytes.data(),
                                    model.bytes.size(), &options)),
        input_names_(model.input_names),
        output_names_(model.output_names) {}

  void run(const std::vector<OrtValue*>& inputs, std::vector<OrtValue*>& outputs) {
    check(api().Run(session_.get(), nullptr, input_pointers_.data(), inputs.data(), inputs.size(),
                    output_pointers_.data(), outputs.size(), outputs.data()));
  }

  void end_profile() {
    OrtAllocator* allocator = nullptr;
    char* path = nullptr;
    check(api().GetAllocatorWithDefaultOptions(&allocator));
    check(api().SessionEndProfiling(session_.get(), allocator, &path));
    allocator->Free(allocator, path);
  }

 private:
  Owned<OrtSession> session_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
  std::vector<const char*> input_pointers_ = c_strings(input_names_);
  std::vector<const char*> output_pointers_ = c_strings(output_names_);
};

// A trace is written only when its profile is ended, and executors last as long as the process.
void end_profile_at_exit(std::shared_ptr<Session> session) {
  static std::mutex mutex;
  static std::vector<std::shared_ptr<Session>> pending;
  const std::lock_guard lock(mutex);
  pending.emplace_back(session.get(), [session](Session*) { session->end_profile(); });
}

class SessionProgram : public Program {
 public:
  SessionProgram(std::shared_ptr<Session> session, const graph::Graph& graph,
                 std::vector<graph::SizeFreeModel::SizeInput> sizes, Donations donations)
      : session_(std::move(session)),
        inputs_(ports_of(graph, graph.inputs)),
        scalars_(ports_of(graph, graph.scalars)),
        outputs_(ports_of(graph, graph.outputs)),
        sizes_(std::move(sizes)),
        donations_(std::move(donations)) {
    for (const auto& [values, is_scalar] : sizes_) {
      const Port port(DType::Int64, is_scalar ? Ints{} : Ints{std::ssize(values)});
      size_values_.push_back(port.wrap(values.data()));
    }
  }

  const Donations& donations() const override { return donations_; }

  void run(const Bindings& bindings) override {
    std::vector<Owned<OrtValue>> owned;
    const auto wrap = [&](const Port& port, const void* data) {
      return owned.emplace_back(port.wrap(data)).get();
    };
    std::vector<OrtValue*> inputs;
    inputs.reserve(inputs_.size() + scalars_.size() + size_values_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      inputs.push_back(wrap(inputs_[i], bindings.inputs[i]));
    }
    for (size_t i = 0; i < scalars_.size(); ++i) {
      inputs.push_back(wrap(scalars_[i], &bindings.scalars[i]));
    }
    for (const auto& value : size_values_) inputs.push_back(value.get());

    std::vector<OrtValue*> outputs;
    outputs.reserve(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const bool is_status = i == bindings.outputs.size();
      outputs.push_back(wrap(outputs_[i], is_status ? bindings.status : bindings.outputs[i]));
    }
    session_->run(inputs, outputs);
  }

 private:
  std::shared_ptr<Session> session_;
  std::vector<Port> inputs_;
  std::vector<Port> scalars_;
  std::vector<Port> outputs_;
  std::vector<graph::SizeFreeModel::SizeInput> sizes_;
  std::vector<Owned<OrtValue>> size_values_;
  Donations donations_;
};

class SessionExecutor : public Executor {
 public:
  explicit SessionExecutor(const Configuration& configuration)
      : env_(environment(configuration.threads)),
        fuses_(configuration.custom_ops),
        profile_dir_(configuration.profile_dir),
        options_(create<OrtSessionOptions>(api().CreateSessionOptions)) {
    check(api().DisablePerSessionThreads(options_.get()));
    // A memory pattern is kept for every set of sizes that a session sees, without a bound.
    check(api().DisableMemPattern(options_.get()));
    check(api().AddSessionConfigEntry(options_.get(), "session.use_env_allocators", "1"));
    check(api().AddSessionConfigEntry(options_.get(), "optimization.disable_specified_optimizers",
                                      kUnsoundOptimizers));
    if (fuses_) add_custom_ops(*options_);
    if (configuration.provider != kCpuProvider)
      append_provider(configuration.provider, configuration.options);
  }

  std::unique_ptr<Program> compile(const graph::Graph& graph, const Donations& offered) override {
    const graph::Graph legal = legalize(graph, fuses_);
    graph::SizeFreeModel model = graph::serialize_without_sizes(
        legal, fuses_ ? fuse(legal) : std::vector<graph::CustomNode>());
    return std::make_unique<SessionProgram>(session_for(model), legal, std::move(model.sizes),
                                            safe_donations(legal, offered));
  }

  void empty_cache() override {}  // the arena belongs to the environment, and cannot shrink

 private:
  void append_provider(const std::string& provider, const Options& options) {
    std::vector<const char*> keys;
    std::vector<const char*> values;
    for (const auto& [key, value] : options) {
      keys.push_back(key.c_str());
      values.push_back(value.c_str());
    }
    check(api().SessionOptionsAppendExecutionProvider(options_.get(), provider.c_str(), keys.data(),
                                                      values.data(), keys.size()));
  }

  std::shared_ptr<Session> session_for(const graph::SizeFreeModel& model) {
    const std::lock_guard lock(mutex_);
    if (const auto* cached = sessions_.find(model.bytes)) return *cached;
    if (!profile_dir_.empty()) {
      const auto prefix = profile_dir_ / ("onnxruntime_" + std::to_string(session_count_++));
      check(api().EnableProfiling(options_.get(), prefix.c_str()));
    }
    auto session = std::make_shared<Session>(env_, *options_, model);
    if (!profile_dir_.empty()) end_profile_at_exit(session);
    ++counters().graphs_compiled;
    return sessions_.insert(model.bytes, std::move(session));
  }

  OrtEnv& env_;
  bool fuses_;
  std::filesystem::path profile_dir_;
  int64_t session_count_ = 0;
  Owned<OrtSessionOptions> options_;
  std::mutex mutex_;
  LruCache<std::string, std::shared_ptr<Session>> sessions_{kCachedSessions};
};

}  // namespace

std::vector<std::string> available_providers() {
  char** names = nullptr;
  int count = 0;
  check(api().GetAvailableProviders(&names, &count));
  std::vector<std::string> providers(names, names + count);
  check(api().ReleaseAvailableProviders(names, count));
  return providers;
}

std::unique_ptr<Executor> make_executor(const Configuration& configuration) {
  return std::make_unique<SessionExecutor>(configuration);
}

}  // namespace torch_ort::runtime::ort
