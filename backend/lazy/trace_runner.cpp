#include "backend/lazy/trace_runner.h"

#include <algorithm>
#include <numeric>

#include "backend/engine/early_checks.h"
#include "runtime/aten/memory.h"
#include "runtime/graph/ops.h"

namespace torch_ort::backend {
namespace {

using runtime::Progress;

// With fewer bytes in inputs that are no longer needed, they are freed after the run.
constexpr size_t kFewestSpentBytes = size_t{16} << 20;

uint64_t stamp_of(const Trace::Slot& slot) { return slot.written ? 0 : slot.storage->stamp(); }

std::vector<bool> find_spent(const Source& source, const Trace& trace) {
  std::vector<bool> spent;
  size_t bytes = 0;
  for (const size_t slot : source.input_slots) {
    const LazyStorage& storage = *trace.slots()[slot].storage;
    spent.push_back(is_spent(storage));
    if (spent.back()) bytes += storage.bytes;
  }
  if (bytes < kFewestSpentBytes) return {};
  // Another thread may have dropped a tensor since it was made an output.
  for (const runtime::Donation& donation : source.offered) spent[donation.input] = false;
  return spent;
}

// `output` is null if it was written over the storage's own buffer.
void adopt(LazyStorage& storage, c10::Storage output, Origin origin, Retired& retired) {
  if (output && storage.is_shared()) {
    const runtime::PlainDispatch plain;
    const auto bytes = static_cast<int64_t>(storage.bytes);
    runtime::bytes_of(storage.buffer(), bytes).copy_(runtime::bytes_of(output, bytes));
  } else if (output) {
    retired.push_back(storage.exchange_buffer(std::move(output)));
  }
  storage.note_change();
  storage.origin = std::move(origin);
}

// While all inputs are as they were, what is finished can be computed again, and is not kept.
void assess(const Executable& executable, std::span<const Progress> progress, Damage& damage) {
  const std::vector<size_t>& slots = executable.source().output_slots;
  bool has_overwritten = false;
  for (const auto& [input, output] : executable.program().donations()) {
    if (progress[output] == Progress::Partial) damage.ruined.push_back(slots[output]);
    has_overwritten = has_overwritten || progress[output] == Progress::Finished;
  }
  if (!has_overwritten && damage.ruined.empty()) return;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (progress[i] == Progress::Finished) damage.finished.push_back(slots[i]);
  }
}

graph::OpIndex last_writer(const Trace& trace, const Source& source, size_t output) {
  if (output >= source.output_slots.size()) return graph::kNoOp;
  const auto slot = static_cast<int32_t>(source.output_slots[output]);
  auto op = static_cast<graph::OpIndex>(trace.op_count()) - 1;
  while (op != graph::kNoOp && std::ranges::count(trace.results_of(op), slot) == 0) --op;
  return op;
}

Lowered lower_checks(const Trace& trace, std::span<const graph::Dim> integers) {
  Lowered whole = lower_trace(trace.words(), integers);
  graph::Graph checks = any_failure(whole.graph);
  if (!is_costly(checks)) {
    return {.graph = std::move(checks), .input_slots = std::move(whole.input_slots)};
  }
  graph::Builder g;
  for (const graph::ValueId id : checks.scalars) g.scalar(checks[id].type.dtype);
  g.output(full(g, {graph::DType::Bool, {1}}, 1));
  return {.graph = std::move(g).finish()};
}

}  // namespace

bool is_spent(const LazyStorage& storage) {
  const c10::Storage& buffer = storage.buffer();
  return !storage.referenced && !storage.is_shared() && buffer.use_count() == 1 &&
         buffer.resizable();
}

void free_spent(LazyStorage& storage, Retired& retired) {
  retired.emplace_back(storage.exchange_buffer({})).set_data_ptr_noswap({});
}

const c10::Storage& TraceRunner::buffer_of(LazyStorage& storage) const {
  if (storage.wait_for_contents) {
    (*storage.wait_for_contents)();
    storage.wait_for_contents.reset();
  }
  if (!storage.buffer()) storage.exchange_buffer(engine_.allocate(storage.bytes));
  TORCH_CHECK(storage.buffer().nbytes() >= storage.bytes, "an ort tensor of ", storage.bytes,
              " bytes shares its memory with a cpu or cuda tensor, whose storage was resized to ",
              storage.buffer().nbytes());
  return storage.buffer();
}

std::shared_ptr<const Executable> TraceRunner::plan(const Trace& trace,
                                                    explanation::Preparation& work) {
  const auto lower = [&](std::span<const graph::Dim> integers) {
    return lower_trace(trace.words(), integers);
  };
  return plans_.get(
      trace.words(), trace.integers(), lower,
      [&](size_t slot) { return stamp_of(trace.slots()[slot]); }, work);
}

std::shared_ptr<Verdict> TraceRunner::run(const Executable& executable, const Trace& trace,
                                          bool frees_inputs, Retired& retired, Damage& damage,
                                          std::span<const OpSite> sites) {
  const Source& source = executable.source();
  std::vector<void*> inputs;
  std::vector<uint64_t> stamps;
  std::vector<Origin> origins(source.input_slots.size());
  bool in_doubt = false;
  for (const size_t slot : source.input_slots) {
    LazyStorage& storage = *trace.slots()[slot].storage;
    if (storage.origin.is_sound()) {
      storage.origin = {};
    } else {
      origins[inputs.size()] = storage.origin;
      in_doubt = true;
    }
    inputs.push_back(buffer_of(storage).mutable_data());
    stamps.push_back(stamp_of(trace.slots()[slot]));
  }
  for (const size_t slot : source.output_slots) {
    LazyStorage& storage = *trace.slots()[slot].storage;
    if (storage.is_shared()) buffer_of(storage);  // which checks that it is still there
  }
  const SpentInputs spent{
      frees_inputs ? find_spent(source, trace) : std::vector<bool>(), [&](size_t input) {
        const size_t slot = damage.ruined.emplace_back(source.input_slots[input]);
        free_spent(*trace.slots()[slot].storage, retired);
      }};

  const auto keep = [&](Executable::Results& results, const auto& is_kept) {
    std::shared_ptr<Verdict> verdict;
    if (results.status || in_doubt) {
      verdict = std::make_shared<Verdict>(executable.graph(), results.status, std::move(origins),
                                          source.output_slots.size());
    }
    for (size_t i = 0; i < source.output_slots.size(); ++i) {
      LazyStorage& storage = *trace.slots()[source.output_slots[i]].storage;
      if (is_kept(i)) adopt(storage, std::move(results.outputs[i]), {verdict, i}, retired);
    }
    return verdict;
  };
  const RunSites run_sites{
      .ops = sites, .writer_of = [&](size_t output) { return last_writer(trace, source, output); }};
  Executable::Remains remains;
  try {
    Executable::Results results =
        executable.run(inputs, trace.scalars(), stamps, spent, &remains, run_sites);
    return keep(results, [](size_t) { return true; });
  } catch (const c10::OutOfMemoryError&) {
    if (!remains.progress.empty()) assess(executable, remains.progress, damage);
    if (damage.finished.empty()) throw;
    damage.verdict =
        keep(remains, [&](size_t i) { return remains.progress[i] == Progress::Finished; });
    throw;
  }
}

Flags TraceRunner::check_early(const Trace& trace, size_t ops) {
  std::vector<size_t> first(std::min(ops, trace.ops_to_last_check()));
  std::iota(first.begin(), first.end(), 0);
  const Trace start = trace.part(first, std::vector<bool>(trace.slots().size(), true));
  explanation::Preparation work;
  const auto executable = check_plans_.get(
      start.words(), start.integers(),
      [&](std::span<const graph::Dim> integers) { return lower_checks(start, integers); },
      [](size_t) { return 0; }, work);
  std::vector<void*> inputs;
  for (const size_t slot : executable->source().input_slots) {
    inputs.push_back(buffer_of(*start.slots()[slot].storage).mutable_data());
  }
  return Flags(executable->run(inputs, start.scalars(), {}).outputs[0]);
}

}  // namespace torch_ort::backend
