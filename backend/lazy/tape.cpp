#include "backend/lazy/tape.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>

#include "backend/engine/settings.h"
#include "runtime/aten_memory.h"
#include "runtime/counters.h"
#include "runtime/streams.h"

namespace torch_ort::backend {
namespace {

// A trace is cut at this many ops. On a GPU, the first cut after a read comes sooner, to give it
// work while the host records, and each one after that is twice as long. cuda-host cuts alike,
// so that it runs the plans that a GPU would.
constexpr size_t kLongestTrace = 2048;
constexpr size_t kFirstGpuTrace = 128;
// A cut stores every tensor that is alive, such as a widened weight or repeated heads. Few are
// alive once a layer has returned, so in a trace with layers a cut waits this many ops for that.
constexpr size_t kLongestWait = 64;
constexpr size_t kLongestOptimizerTrace = 32768;
constexpr size_t kMaxHeldBytes = size_t{1} << 30;
// With fewer bytes in inputs that are no longer needed, they are freed after the run.
constexpr size_t kFewestSpentBytes = size_t{16} << 20;

bool any_is_shared(std::span<const Trace::Slot> slots) {
  return std::ranges::any_of(slots, [](const auto& slot) { return slot.storage->is_shared(); });
}

// Whether nothing else can see the buffer, and its memory is an allocator's, which needs no Python.
bool is_spent(const LazyStorage& storage) {
  const c10::Storage& buffer = storage.buffer();
  return !storage.referenced && !storage.is_shared() && buffer.use_count() == 1 &&
         buffer.resizable();
}

uint64_t stamp_of(const Trace::Slot& slot) { return slot.written ? 0 : slot.storage->stamp(); }

void raise_faults(std::span<const at::Tensor> results) {
  for (const at::Tensor& result : results) {
    if (const graph::Check* fault = lazy_storage(result).origin.fault()) raise(*fault);
  }
}

}  // namespace

Tape::Tape(Engine& engine, std::unique_ptr<TapeObserver> checker)
    : engine_(engine),
      first_cut_(engine.traits().is_asynchronous ? kFirstGpuTrace : kLongestTrace),
      checker_(std::move(checker)),
      next_cut_(first_cut_),
      plans_(engine) {}

bool Tape::record(const OpCall& call) {
  RECORD_FUNCTION("torch_ort::record", c10::ArrayRef<const c10::IValue>());
  Locked locked(mutex_);
  if (trace_.ends_with_layer() && trace_.op_count() >= next_cut_) cut_for_length(locked);
  size_t known_slots = trace_.slots().size();
  if (!trace_.append(call)) {
    cut(locked, "a storage was used in a second dtype");
    known_slots = 0;
    if (!trace_.append(call)) return false;
  }
  runtime::counters().ops_recorded.fetch_add(1, std::memory_order_relaxed);
  if (checker_) checker_->check_op(call);
  if (settings().sync) {
    cut(locked, "TORCH_ORT_SYNC is set");
    raise_faults(call.results);
  } else if (any_is_shared(std::span(trace_.slots()).subspan(known_slots))) {
    restart(locked, "an op used memory that is shared with a cpu or cuda tensor");
    raise_faults(call.results);
  } else if (trace_.op_count() >= next_cut_ + (trace_.has_layers() ? kLongestWait : 0)) {
    cut_for_length(locked);
  }
  return true;
}

void Tape::flush(std::string_view reason) {
  Locked locked(mutex_);
  restart(locked, reason);
}

void Tape::begin_long_trace(std::string_view reason) {
  Locked locked(mutex_);
  cut(locked, reason);
  next_cut_ = kLongestOptimizerTrace;
}

c10::Storage Tape::materialize(LazyStorage& storage, Access access, std::string_view reason) {
  Locked locked(mutex_);
  if (storage.slot != LazyStorage::kNoSlot &&
      (access == Access::Write || trace_.slots()[storage.slot].written || !storage.buffer())) {
    restart(locked, reason);
  }
  // The caller's stream may be another, and must see what has been issued.
  const runtime::OnDefaultStream stream(engine_.memory);
  if (const graph::Check* fault = storage.origin.fault()) raise(*fault);
  storage.origin = {};
  if (access == Access::Write) storage.note_change();
  return buffer_of(storage);
}

const c10::Storage& Tape::buffer_of(LazyStorage& storage) {
  if (!storage.buffer()) storage.exchange_buffer(engine_.allocate(storage.bytes));
  return storage.buffer();
}

bool Tape::try_replace(LazyStorage& storage, c10::Storage buffer) {
  Locked locked(mutex_);
  if (storage.slot != LazyStorage::kNoSlot || storage.is_shared()) return false;
  locked.buffers.push_back(storage.exchange_buffer(std::move(buffer)));
  storage.origin = {};
  return true;
}

bool Tape::is_blank(LazyStorage& storage) {
  const Locked locked(mutex_);
  return storage.slot == LazyStorage::kNoSlot && !storage.buffer() && storage.origin.is_sound();
}

void Tape::note_held(size_t bytes) {
  Locked locked(mutex_);
  if (trace_.op_count() == 0) return;
  held_bytes_ += bytes;
  if (held_bytes_ > kMaxHeldBytes) cut(locked, "pending ops held too much memory");
}

void Tape::cut_for_length(Locked& locked) {
  next_cut_ = std::min(2 * next_cut_, kLongestTrace);
  cut(locked, "the trace reached its length limit");
}

void Tape::restart(Locked& locked, std::string_view reason) {
  next_cut_ = first_cut_;
  cut(locked, reason);
}

void Tape::cut(Locked& locked, std::string_view reason) {
  const auto cleanup = c10::make_scope_exit([&] {
    std::move(trace_.slots().begin(), trace_.slots().end(), std::back_inserter(locked.slots));
    trace_.clear();
    if (checker_) checker_->forget();
    held_bytes_ = 0;
  });
  if (!trace_.close()) return;
  try {
    engine_.executor->check_not_capturing();
    const runtime::OnDefaultStream stream(engine_.memory);
    explanation::Preparation work;
    const auto lower = [&](std::span<const graph::Dim> integers) {
      return lower_trace(trace_.words(), integers);
    };
    const auto executable = plans_.get(
        trace_.words(), trace_.integers(), lower,
        [this](size_t slot) { return stamp_of(trace_.slots()[slot]); }, work);
    run(*executable, locked);
    if (checker_) checker_->check_graph();
    if (locked.user_line) explanation::add_graph(*locked.user_line, reason, work, *executable);
  } catch (const c10::Error& error) {
    fail_trace(error.what_without_backtrace());
    throw;
  } catch (const std::exception& error) {
    fail_trace(error.what());
    throw;
  }
}

SpentInputs Tape::spent_inputs(const Source& source, Locked& locked) {
  const auto storage_of = [this, &source](size_t input) -> LazyStorage& {
    return *trace_.slots()[source.input_slots[input]].storage;
  };
  std::vector<bool> spent(source.input_slots.size());
  size_t bytes = 0;
  for (size_t input = 0; input < spent.size(); ++input) {
    spent[input] = is_spent(storage_of(input));
    if (spent[input]) bytes += storage_of(input).bytes;
  }
  if (bytes < kFewestSpentBytes) return {};
  // Another thread may have dropped a tensor since it was made an output.
  for (const runtime::Donation& donation : source.offered) spent[donation.input] = false;
  return {
      std::move(spent), [storage_of, &locked](size_t input) {
        locked.buffers.emplace_back(storage_of(input).exchange_buffer({})).set_data_ptr_noswap({});
      }};
}

void Tape::run(const Executable& executable, Locked& locked) {
  const Source& plan = executable.source();
  std::vector<void*> inputs;
  std::vector<uint64_t> stamps;
  std::vector<Origin> origins(plan.input_slots.size());
  bool in_doubt = false;
  for (const size_t slot : plan.input_slots) {
    LazyStorage& storage = *trace_.slots()[slot].storage;
    if (storage.origin.is_sound()) {
      storage.origin = {};
    } else {
      origins[inputs.size()] = storage.origin;
      in_doubt = true;
    }
    inputs.push_back(buffer_of(storage).mutable_data());
    stamps.push_back(stamp_of(trace_.slots()[slot]));
  }

  auto [outputs, status] =
      executable.run(inputs, trace_.scalars(), stamps, spent_inputs(plan, locked));
  std::shared_ptr<Verdict> verdict;
  if (status || in_doubt) {
    verdict = std::make_shared<Verdict>(executable.graph(), status, std::move(origins));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    LazyStorage& storage = *trace_.slots()[plan.output_slots[i]].storage;
    if (outputs[i] && storage.is_shared()) {
      const runtime::PlainDispatch plain;
      const auto bytes = static_cast<int64_t>(storage.bytes);
      runtime::bytes_of(storage.buffer(), bytes).copy_(runtime::bytes_of(outputs[i], bytes));
    } else if (outputs[i]) {
      locked.buffers.push_back(storage.exchange_buffer(std::move(outputs[i])));
    }
    storage.note_change();
    storage.origin = {verdict, i};
  }
}

// What the trace was to write must not pass for a result.
void Tape::fail_trace(const std::string& reason) {
  const auto verdict = std::make_shared<Verdict>(
      graph::Check{graph::Check::Kind::Runtime,
                   "this tensor has no value, because its graph failed: " + reason});
  for (const Trace::Slot& slot : trace_.slots()) {
    if (!slot.written) continue;
    slot.storage->origin = {verdict, 0};
    slot.storage->note_change();
  }
}

}  // namespace torch_ort::backend
