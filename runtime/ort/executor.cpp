#include "runtime/ort/executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

#include "runtime/counters.h"
#include "runtime/ort/environment.h"
#include "runtime/ort/legalize.h"
#include "runtime/ort/lifetimes.h"
#include "runtime/ort/providers.h"
#include "runtime/ort/session.h"
#include "runtime/ort/weights.h"
#include "runtime/support/lru_cache.h"
#include "runtime/weight_watch.h"

namespace torch_ort::runtime::ort {
namespace {

using graph::Graph;
using graph::SessionModel;

constexpr size_t kCachedSessions = 256;
// Each of these holds a packed copy of its weights.
constexpr size_t kFrozenSessions = 8;
// Fewer bytes of weights are not worth a second session.
constexpr int64_t kFewestFrozenBytes = int64_t{1} << 16;

// Rewrites that change results: they drop lossy casts, and let padding take part in MaxPool.
constexpr const char* kUnsoundOptimizers = "CastChainElimination;Pad_Fusion";

// A trace is written only when its profile is ended, and executors last as long as the process.
void end_profile_at_exit(const std::shared_ptr<Session>& session) {
  static std::mutex mutex;
  static std::vector<std::shared_ptr<Session>> pending;
  const std::lock_guard lock(mutex);
  pending.emplace_back(session.get(), [session](Session*) { session->end_profile(); });
}

// An input whose contents a session takes for constant.
struct Weight {
  size_t input;
  uint64_t stamp;
  const void* data;

  bool is_in(const Bindings& bindings) const {
    return bindings.stamps[input] == stamp && bindings.inputs[input] == data;
  }
};

using Weights = std::vector<Weight>;

// A graph's session with some inputs as constants. The executor may drop that session at any time.
struct Frozen {
  Weights weights;
  std::string key;
  std::weak_ptr<Session> session;
  SessionCall call;
};

class SessionExecutor : public Executor {
 public:
  explicit SessionExecutor(Configuration configuration)
      : Executor({}),
        configuration_(std::move(configuration)),
        env_(environment(configuration_.threads)),
        options_(session_options(configuration_.threads)) {
    // A memory pattern is kept for every set of sizes that a session sees, without a bound.
    check(api().DisableMemPattern(options_.get()));
    // Packed weights then return to the system with their session, and not to the arena.
    check(api().AddSessionConfigEntry(options_.get(),
                                      "session.use_device_allocator_for_initializers", "1"));
    check(api().AddSessionConfigEntry(options_.get(), "optimization.disable_specified_optimizers",
                                      kUnsoundOptimizers));
    if (configuration_.provider != kCpuProvider) {
      append_provider(env_, *options_, configuration_.provider, configuration_.options);
    }
  }

  std::unique_ptr<Program> compile(const Graph& graph, const Donations& offered) override;

  // The arena belongs to the environment, and cannot shrink.
  void empty_cache() override {
    const std::lock_guard lock(mutex_);
    frozen_sessions_.clear();
  }

  // Graphs that differ only in sizes share a frozen session too.
  std::shared_ptr<const Frozen> freeze(const Graph& graph, Weights weights) {
    const Graph legal = legalize(graph);
    std::vector<size_t> frozen;
    std::vector<Owned<OrtValue>> values;
    std::string key;
    for (const auto& [input, stamp, data] : weights) {
      frozen.push_back(input);
      values.push_back(Port(legal[legal.inputs[input]].type).wrap(data));
      key += fmt::format("{} {} ", stamp, data);
    }
    SessionModel model = graph::serialize_for_session(legal, sizes(), frozen);
    key += model.bytes;

    const std::lock_guard lock(mutex_);
    const auto* session = frozen_sessions_.find(key);
    if (session == nullptr)
      session = &frozen_sessions_.insert(key, new_session(model, std::move(values)));
    ++counters().graphs_specialized;
    return std::make_shared<Frozen>(Frozen{std::move(weights), std::move(key), *session,
                                           SessionCall(legal, std::move(model.sizes), frozen)});
  }

  void thaw(const Frozen& frozen) {
    const std::lock_guard lock(mutex_);
    frozen_sessions_.erase(frozen.key);
  }

 private:
  graph::Sizes sizes() const {
    return configuration_.provider == kCpuProvider ? graph::Sizes::Inputs : graph::Sizes::Constants;
  }

  std::shared_ptr<Session> new_session(const SessionModel& model,
                                       std::vector<Owned<OrtValue>> initializers) {
    const auto options = create<OrtSessionOptions>(api().CloneSessionOptions, options_.get());
    const std::vector<const char*> names = c_strings(model.frozen_names);
    for (size_t i = 0; i < names.size(); ++i) {
      const OrtValue* value = initializers[i].get();
      check(api().AddExternalInitializers(options.get(), &names[i], &value, 1));
    }
    const std::filesystem::path& folder = configuration_.profile_dir;
    if (!folder.empty()) {
      std::filesystem::create_directories(folder);
      const auto prefix = folder / fmt::format("onnxruntime_{}", profiles_++);
      check(api().EnableProfiling(options.get(), prefix.c_str()));
    }
    auto session = std::make_shared<Session>(env_, *options, model, std::move(initializers));
    if (!folder.empty()) end_profile_at_exit(session);
    return session;
  }

  const Configuration configuration_;
  OrtEnv& env_;
  Owned<OrtSessionOptions> options_;
  std::mutex mutex_;
  int64_t profiles_ = 0;
  LruCache<std::string, std::shared_ptr<Session>> sessions_{kCachedSessions};
  LruCache<std::string, std::shared_ptr<Session>> frozen_sessions_{kFrozenSessions};
};

class SessionProgram : public Program {
 public:
  SessionProgram(SessionExecutor& executor, const Graph& graph, std::shared_ptr<Session> session,
                 SessionCall call)
      : executor_(executor), session_(std::move(session)), call_(std::move(call)) {
    for (const size_t input : find_weights(graph)) watch_.add(input);
    if (!watch_.is_empty()) graph_ = graph;
  }

  // A session allocates as it goes, and one that fails does not say what it has written.
  const Donations& donations() const override { return no_donations_; }

  std::vector<Lifetime> lifetimes(const Graph& graph) const override {
    return ort::lifetimes(legalize(graph));
  }

  void run(const Bindings& bindings) override {
    if (const auto frozen = frozen_for(bindings)) {
      if (const auto session = frozen->session.lock()) return frozen->call.run(*session, bindings);
    }
    call_.run(*session_, bindings);
  }

 private:
  std::shared_ptr<const Frozen> frozen_for(const Bindings& bindings) {
    if (bindings.stamps.empty() || watch_.is_empty()) return nullptr;
    const std::lock_guard lock(mutex_);
    if (frozen_) {
      const auto is_unchanged = [&](const Weight& weight) { return weight.is_in(bindings); };
      if (std::ranges::all_of(frozen_->weights, is_unchanged) && !frozen_->session.expired())
        return frozen_;
      executor_.thaw(*std::exchange(frozen_, nullptr));
      // A session is costly to make, so the unchanged weights wait for the others.
      watch_.restart();
    }
    Weights weights = steady_weights(bindings);
    if (!weights.empty()) frozen_ = executor_.freeze(graph_, std::move(weights));
    return frozen_;
  }

  // Empty if they are too small or too large to freeze.
  Weights steady_weights(const Bindings& bindings) {
    // A session refers to a weight's memory, so a weight that has moved counts as changed.
    const auto stamp_of = [&](size_t input) {
      const uint64_t stamp = bindings.stamps[input];
      return stamp == 0 ? 0 : std::rotl(stamp, 32) ^ std::hash<void*>()(bindings.inputs[input]);
    };
    Weights weights;
    int64_t bytes = 0;
    for (const size_t input : watch_.observe(stamp_of)) {
      weights.push_back({input, bindings.stamps[input], bindings.inputs[input]});
      bytes += byte_count(graph_[graph_.inputs[input]].type);
    }
    return bytes >= kFewestFrozenBytes && bytes <= kMostFrozenBytes ? weights : Weights();
  }

  SessionExecutor& executor_;
  std::shared_ptr<Session> session_;
  SessionCall call_;
  Donations no_donations_;
  std::mutex mutex_;
  WeightWatch watch_;
  Graph graph_;  // kept only if it may be frozen
  std::shared_ptr<const Frozen> frozen_;
};

// ONNX Runtime refuses a model with no outputs, which is what a graph of empty tensors comes to.
class IdleProgram : public Program {
 public:
  const Donations& donations() const override { return no_donations_; }
  std::vector<Lifetime> lifetimes(const Graph& /*graph*/) const override { return {}; }
  void run(const Bindings& /*bindings*/) override {}

 private:
  Donations no_donations_;
};

std::unique_ptr<Program> SessionExecutor::compile(const Graph& graph,
                                                  const Donations& /*offered*/) {
  const Graph legal = legalize(graph);
  if (legal.outputs.empty()) return std::make_unique<IdleProgram>();
  SessionModel model = graph::serialize_for_session(legal, sizes());
  const std::lock_guard lock(mutex_);
  const auto* session = sessions_.find(model.bytes);
  if (session == nullptr) {
    session = &sessions_.insert(model.bytes, new_session(model, {}));
    ++counters().graphs_compiled;
  }
  return std::make_unique<SessionProgram>(*this, graph, *session,
                                          SessionCall(legal, std::move(model.sizes), {}));
}

}  // namespace

std::unique_ptr<Executor> make_executor(const Configuration& configuration) {
  return std::make_unique<SessionExecutor>(configuration);
}

}  // namespace torch_ort::runtime::ort
