#include "runtime/ort/environment.h"

#include "runtime/graph/builder.h"
#include "runtime/graph/serialize.h"

namespace torch_ort::runtime::ort {
namespace {

struct Environment {
  OrtEnv* env = nullptr;
  int threads = 0;
  bool has_thread_pool = true;
};

bool succeeded(OrtStatus* status) { return Owned<OrtStatus>(status) == nullptr; }

Owned<OrtSessionOptions> options_for(const Environment& environment) {
  auto options = create<OrtSessionOptions>(api().CreateSessionOptions);
  check(api().SetSessionLogSeverityLevel(options.get(), ORT_LOGGING_LEVEL_FATAL));
  check(api().AddSessionConfigEntry(options.get(), "session.use_env_allocators", "1"));
  if (environment.has_thread_pool) {
    check(api().DisablePerSessionThreads(options.get()));
  } else {
    check(api().SetIntraOpNumThreads(options.get(), environment.threads));
    check(api().AddSessionConfigEntry(options.get(), "session.intra_op.allow_spinning", "0"));
  }
  return options;
}

// ONNX Runtime tells whether an environment has a thread pool only by refusing a session.
bool takes_a_session(const Environment& environment) {
  graph::Builder g;
  const graph::Value x = g.input({graph::DType::Float32, {}});
  g.output(g.add(graph::Op::Abs, {x}, x.type()));
  const std::string model =
      graph::serialize_for_session(std::move(g).finish(), graph::Sizes::Constants, {}).bytes;
  OrtSession* session = nullptr;
  OrtStatus* status = api().CreateSessionFromArray(environment.env, model.data(), model.size(),
                                                   options_for(environment).get(), &session);
  const Owned<OrtSession> owned(session);
  return succeeded(status);
}

Environment open_environment(int threads) {
  const auto threading = create<OrtThreadingOptions>(api().CreateThreadingOptions);
  check(api().SetGlobalIntraOpNumThreads(threading.get(), threads));
  check(api().SetGlobalInterOpNumThreads(threading.get(), 1));
  // Spinning threads would take the cores from PyTorch's.
  check(api().SetGlobalSpinControl(threading.get(), 0));
  Environment environment{.threads = threads};
  check(api().CreateEnvWithGlobalThreadPools(ORT_LOGGING_LEVEL_FATAL, "torch_ort", threading.get(),
                                             &environment.env));
  check(api().DisableTelemetryEvents(environment.env));
  // This fails if the program has given the environment an allocator, which then serves as well.
  succeeded(api().CreateAndRegisterAllocator(environment.env, &cpu_memory(), nullptr));
  environment.has_thread_pool = takes_a_session(environment);
  return environment;
}

const Environment& shared_environment(int threads) {
  static const Environment instance = open_environment(threads);
  return instance;
}

}  // namespace

OrtEnv& environment(int threads) { return *shared_environment(threads).env; }

Owned<OrtSessionOptions> session_options(int threads) {
  return options_for(shared_environment(threads));
}

}  // namespace torch_ort::runtime::ort
