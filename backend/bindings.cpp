// What the Python package calls, as torch.library ops and classes, so that one build serves every
// version of Python.

#include <torch/library.h>

#include "backend/bytes.h"
#include "backend/compile/compiled_graph.h"
#include "backend/device/collectives.h"
#include "backend/device/device.h"
#include "backend/device/generator.h"
#include "backend/device/gradients.h"
#include "backend/engine/difference.h"
#include "backend/engine/profile.h"
#include "backend/engine/settings.h"
#include "backend/engine/stats.h"
#include "backend/ops/dispatch.h"
#include "backend/ops/head_loss.h"
#include "backend/torch_ort.h"
#include "backend/value_errors.h"
#include "runtime/counters.h"
#include "runtime/cuda/dry_executor.h"
#include "runtime/cuda/replays.h"

namespace torch_ort::backend {
namespace {

using Counts = c10::Dict<std::string, int64_t>;

Counts to_dict(const std::map<std::string, int64_t>& counts) {
  Counts dict;
  for (const auto& [name, count] : counts) dict.insert(name, count);
  return dict;
}

std::tuple<Counts, Counts> stats_as_dicts() {
  const Stats current = stats();
  return {to_dict(current.counters), to_dict(current.fallbacks)};
}

Counts dry_totals_as_dict() {
  const auto& [launches, library_calls, in_library, computing] = runtime::cuda::dry_totals();
  return to_dict({{"launches_issued", launches},
                  {"calls_issued", library_calls},
                  {"library_nanoseconds", in_library},
                  {"kernel_nanoseconds",
                   runtime::counters().kernel_bytes / runtime::cuda::kH100BytesPerNanosecond},
                  {"computing_nanoseconds", computing}});
}

c10::Dict<std::string, bool> traits_as_dict(const std::string& executor) {
  const Traits traits = traits_of(executor);
  c10::Dict<std::string, bool> dict;
  dict.insert("uses_gpu_memory", memory_type_of(executor) == c10::kCUDA);
  dict.insert("is_asynchronous", traits.is_asynchronous);
  dict.insert("calls_kernels", traits.calls_kernels);
  dict.insert("fuses_dropout", traits.fuses_dropout);
  dict.insert("recomputes", traits.recomputes);
  return dict;
}

void bind_device(int64_t index, const std::string& executor,
                 const c10::Dict<std::string, std::string>& given) {
  runtime::Options options;
  for (const auto& entry : given) options.emplace(entry.key(), entry.value());
  with_value_errors([&] { set_device(index, executor, options); });
}

at::Generator generator_of(int64_t index) {
  check_device_index(index);
  return default_generator(static_cast<c10::DeviceIndex>(index));
}

// A tuple for each event, with its fields in their order.
c10::IValue stop_explaining(int64_t started) {
  using c10::ivalue::Tuple;
  std::vector<c10::IValue> events;
  for (const auto& [line, ops, cut, work, model, kernels, in_place, lives] :
       explanation::stop(started)) {
    std::vector<c10::IValue> buffers;
    for (const auto& [role, op, bytes, first, last] : lives) {
      buffers.emplace_back(
          Tuple::create(static_cast<int64_t>(role), std::string(name_of(op)), bytes, first, last));
    }
    events.emplace_back(Tuple::create(line, ops, cut, work, tensor_of_bytes(model), kernels,
                                      in_place, Tuple::create(std::move(buffers))));
  }
  return Tuple::create(std::move(events));
}

c10::IValue tally_as_tuples() {
  using c10::ivalue::Tuple;
  std::vector<c10::IValue> rows;
  for (const auto& [entry, count] : explanation::tally()) {
    rows.emplace_back(Tuple::create(entry.kind, entry.user_line, entry.cause, count));
  }
  return Tuple::create(std::move(rows));
}

// The whole time, that of each phase, and a tuple for each row with its key's and amounts' fields.
c10::IValue stop_profile() {
  using c10::ivalue::Tuple;
  const auto [seconds, phases, totals] = profile::stop();
  std::vector<c10::IValue> rows;
  for (const auto& [key, amounts] : totals) {
    rows.emplace_back(Tuple::create(std::vector<c10::IValue>{
        key.line, key.is_backward, static_cast<int64_t>(key.kind), key.op, key.shapes,
        amounts.calls, amounts.seconds, amounts.flops, amounts.copied_bytes,
        std::vector<std::string>(amounts.fused.begin(), amounts.fused.end())}));
  }
  return Tuple::create(seconds, std::vector<double>(phases.begin(), phases.end()),
                       Tuple::create(std::move(rows)));
}

TORCH_LIBRARY(torch_ort, m) {
  m.def("claim", claim);
  m.def("set_onnxruntime_library", set_onnxruntime_library);
  m.def("add_provider_library", add_provider_library);
  m.def("set_device", bind_device);
  m.def("executor", executor);
  m.def("traits_of", traits_as_dict);
  m.def("check_executor_name",
        [](const std::string& name) { with_value_errors([&] { check_executor_name(name); }); });
  m.def("is_in_bad_fork", is_in_bad_fork);
  m.def("memory_device", [](int64_t index) { return tape_of(index).engine().memory; });
  m.def("to_native", to_native);
  m.def("from_native", from_native);
  m.def("max_devices", []() -> int64_t { return kMaxDevices; });
  m.def("device_count", device_count);
  m.def("current_device", []() -> int64_t { return current_device(); });
  m.def("set_current_device", choose_device);
  m.def("default_generator", generator_of);
  m.def("synchronize", synchronize);
  m.def("flush", [](int64_t index) { tape_of(index).flush("flush() was called"); });
  m.def("begin_optimizer_step", begin_optimizer_step);
  m.def("end_optimizer_step", end_optimizer_step);
  m.def("begin_replacing_buffer", begin_replacing_buffer);
  m.def("is_any_tensor_lost", Verdict::any_has_failed);
  m.def("is_lost", [](at::TensorList tensors) { return std::ranges::any_of(tensors, is_lost); });
  m.def("cache_dir", [] { return settings().cache_dir.string(); });
  m.def("is_checking", [] { return settings().check; });
  m.def("describe_difference", [](const at::Tensor& actual, const at::Tensor& expected) {
    return describe_difference(actual, expected);
  });
  m.def("user_line() -> str");
  m.def("adopt_autocast(str name, str overload) -> ()");
  m.def("start_explaining", explanation::start);
  m.def("stop_explaining", stop_explaining);
  m.def("start_tally", explanation::start_tally);
  m.def("tally", tally_as_tuples);
  m.def("start_profile", profile::start);
  m.def("stop_profile", stop_profile);
  m.def("add_fallback_time", profile::add_fallback);
  m.def("allow_replays", runtime::cuda::allow_replays);
  m.def("stats", stats_as_dicts);
  m.def("reset_stats", reset_stats);
  m.def("has_staged_receives", has_staged_receives);
  m.def("finish_staged_receives", finish_staged_receives);
  m.def("is_large_head", is_large_head);
  m.def("choose_head_blocks", choose_head_blocks);
  m.def("dry_totals", dry_totals_as_dict);
  m.def("note_fallback", [](const std::string& op) {
    check_fallback_allowed(op);
    count_fallback(op);
  });
  m.def("has_rule", [](const std::string& op) { return find_operator(op) != nullptr; });

  m.class_<FxLowering>("Lowering")
      .def(torch::init<std::vector<int64_t>>())
      .def("input", &FxLowering::input)
      .def("call", &FxLowering::call)
      .def("note_line", &FxLowering::note_line)
      .def("call_kernel", &FxLowering::call_kernel)
      .def("output", &FxLowering::output)
      .def("output_with_gaps", &FxLowering::output_with_gaps)
      .def("overwrite", &FxLowering::overwrite);
  m.class_<CompiledGraph>("CompiledGraph")
      .def(torch::init<c10::intrusive_ptr<FxLowering>, c10::IValue, c10::Device, std::string,
                       bool>())
      .def("run", &CompiledGraph::run);
}

}  // namespace
}  // namespace torch_ort::backend
