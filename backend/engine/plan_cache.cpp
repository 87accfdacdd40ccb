#include "backend/engine/plan_cache.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "backend/engine/profile.h"
#include "backend/engine/settings.h"
#include "runtime/counters.h"

namespace torch_ort::backend {
namespace {

using graph::Ints;

constexpr size_t kMostEntries = 512;
constexpr size_t kMostPlanBytes = size_t{256} << 20;
// A binding is quick to make again. It is kept for the sake of its captures.
constexpr size_t kMostBindingBytes = size_t{32} << 20;
constexpr size_t kMostSiblings = 32;

size_t bytes_of(const Ints& words) { return words.capacity() * sizeof(int64_t); }

Ints key_of(const Ints& integers, int64_t family) {
  Ints key;
  key.reserve(integers.size() + 1);
  key.assign(integers.begin(), integers.end());
  key.push_back(family);
  return key;
}

}  // namespace

PlanCache::PlanCache(Engine& engine)
    : engine_(engine),
      tracks_sizes_(engine.traits().tracks_sizes),
      families_(kMostEntries, kMostPlanBytes),
      bindings_(kMostEntries, kMostBindingBytes),
      exact_(kMostEntries, kMostPlanBytes) {}

std::shared_ptr<const Executable> PlanCache::get(const Ints& structure, const Ints& integers,
                                                 const Lower& lower, const StampOf& stamp_of,
                                                 explanation::Preparation& work) {
  const profile::Timer timer(profile::Phase::Planning);
  const Request request{integers, lower, stamp_of, work};
  const std::shared_ptr<Family> family = family_of(structure);
  // How a general plan rounds depends on the sizes that came before, which a resumed run never saw.
  if (!tracks_sizes_ || family->is_deterministic || at::globalContext().deterministicAlgorithms()) {
    return get_exact(*family, request);
  }
  const Ints steady = family->watch.observe(stamp_of);
  if (steady.empty()) return get_general(structure, family, request);

  Ints frozen{-family->id};  // no front end's structure starts with a negative word
  frozen.insert(frozen.end(), steady.begin(), steady.end());
  const std::shared_ptr<Family> twin = family_of(frozen);
  if (twin->siblings.empty()) {
    twin->steady = steady;
    // It need not find out again which sizes move, unless these are still the first.
    if (!family->siblings.front()->source->sizes->evaluate(integers)) {
      twin->samples = family->samples;
    }
  }
  return get_general(frozen, twin, request);
}

std::shared_ptr<const Executable> PlanCache::get_exact(const Family& family,
                                                       const Request& request) {
  Ints key = key_of(request.integers, family.id);
  if (const auto* cached = exact_.find(key)) return *cached;
  RECORD_FUNCTION("torch_ort::lower", c10::ArrayRef<const c10::IValue>());
  request.work.start_lowering();
  std::shared_ptr<const Executable> executable =
      plan_exactly(request.lower(graph::to_shape(request.integers)));
  request.work.finish_lowering(executable->source().ops);
  const size_t bytes =
      bytes_of(key) + executable->bytes_held() + bytes_held(executable->source().graph);
  return exact_.insert(std::move(key), std::move(executable), bytes);
}

std::shared_ptr<const Executable> PlanCache::get_general(const Ints& structure,
                                                         const std::shared_ptr<Family>& family,
                                                         const Request& request) {
  Ints key = key_of(request.integers, family->id);
  if (const Binding* cached = bindings_.find(key)) {
    if (const auto sibling = cached->sibling.lock()) sibling->last_used = ++clock_;
    return cached->executable;
  }
  Binding binding = bind(structure, family, request);
  const size_t bytes = bytes_of(key) + binding.executable->bytes_held();
  return bindings_.insert(std::move(key), std::move(binding), bytes).executable;
}

std::shared_ptr<PlanCache::Family> PlanCache::family_of(const Ints& structure) {
  if (const auto* found = families_.find(structure)) return *found;
  auto family = std::make_shared<Family>(Family{.id = ++clock_});
  store(structure, family);
  return family;
}

void PlanCache::store(const Ints& structure, const std::shared_ptr<Family>& family) {
  size_t bytes = structure.size() * sizeof(int64_t);
  for (const Ints& sample : family->samples) bytes += bytes_of(sample);
  for (const auto& sibling : family->siblings) bytes += sibling->bytes;
  families_.erase(structure);
  families_.insert(structure, family, bytes);
  // A binding would keep a plan alive that no longer counts.
  bindings_.erase_if([](const Binding& binding) { return binding.sibling.expired(); });
}

std::unique_ptr<Executable> PlanCache::plan_exactly(Lowered lowered) const {
  RECORD_FUNCTION("torch_ort::compile", c10::ArrayRef<const c10::IValue>());
  auto source = std::make_shared<const Source>(std::move(lowered), nullptr);
  auto program = engine_.executor->compile(source->graph, source->offered);
  return std::make_unique<Executable>(engine_, std::move(source), std::move(program));
}

std::unique_ptr<runtime::GeneralProgram> PlanCache::plan(Family& family, const Source& source,
                                                         const StampOf& stamp_of) const {
  RECORD_FUNCTION("torch_ort::compile", c10::ArrayRef<const c10::IValue>());
  std::vector<uint64_t> stamps;
  if (!family.steady.empty()) {
    for (const size_t slot : source.input_slots) {
      const bool is_steady = std::ranges::count(family.steady, slot) != 0;
      stamps.push_back(is_steady ? stamp_of(slot) : 0);
    }
  }
  auto program = engine_.executor->compile_general(source.graph, source.offered, stamps);
  if (family.steady.empty() && family.watch.is_empty()) {
    for (const size_t input : engine_.executor->find_weights(source.graph)) {
      family.watch.add(source.input_slots[input]);
    }
    family.watch.observe(stamp_of);
  }
  return program;
}

std::shared_ptr<PlanCache::Sibling> PlanCache::add_sibling(Family& family,
                                                           const Request& request) const {
  const auto& [integers, lower, stamp_of, work] = request;
  RECORD_FUNCTION("torch_ort::lower", c10::ArrayRef<const c10::IValue>());
  work.start_lowering();
  std::vector<Ints> samples{integers};
  const size_t kept = std::min(family.samples.size(), graph::SizeTable::kMostSamples - 1);
  std::copy_n(family.samples.begin(), kept, std::back_inserter(samples));
  auto table = std::make_unique<graph::SizeTable>(samples);
  Lowered lowered = lower(table->integers());
  auto sibling = std::make_shared<Sibling>();
  sibling->source = std::make_shared<const Source>(std::move(lowered), std::move(table));
  const Source& source = *sibling->source;
  sibling->program = plan(family, source, stamp_of);
  source.sizes->seal();
  sibling->bytes =
      bytes_held(source.graph) + source.sizes->bytes() + sibling->program->bytes_held();
  work.finish_lowering(source.ops,
                       family.siblings.empty()
                           ? ""
                           : family.siblings.back()->source->sizes->describe_failure(integers));
  if (family.siblings.empty() && !family.steady.empty()) work.note_freezing();

  family.samples = std::move(samples);
  family.is_deterministic = source.is_deterministic;
  if (family.siblings.size() == kMostSiblings) {
    family.siblings.erase(std::ranges::min_element(family.siblings, {}, &Sibling::last_used));
  }
  return family.siblings.emplace_back(std::move(sibling));
}

PlanCache::Binding PlanCache::bind(const Ints& structure, const std::shared_ptr<Family>& family,
                                   const Request& request) {
  const Ints& integers = request.integers;
  std::optional<Ints> values;
  const auto fits = [&](const std::shared_ptr<Sibling>& sibling) {
    RECORD_FUNCTION("torch_ort::bind", c10::ArrayRef<const c10::IValue>());
    values = sibling->source->sizes->evaluate(integers);
    return values.has_value();
  };
  std::shared_ptr<Sibling> sibling;
  if (const auto found = std::ranges::find_if(family->siblings, fits);
      found != family->siblings.end()) {
    sibling = *found;
    request.work.note_binding();
  } else {
    sibling = add_sibling(*family, request);
    store(structure, family);
    ensure(fits(sibling), "a plan fails its own guards");
  }
  sibling->last_used = ++clock_;

  RECORD_FUNCTION("torch_ort::bind", c10::ArrayRef<const c10::IValue>());
  auto program = sibling->program->bind(values.value());
  auto executable = std::make_shared<Executable>(engine_, sibling->source, std::move(program),
                                                 std::move(values).value());
  if (settings().check_plans && sibling->source->sizes->has_symbols()) {
    Lowered fresh = request.lower(graph::to_shape(integers));
    fresh.offered.clear();
    executable->check_against(plan_exactly(std::move(fresh)));
  }
  return {std::move(executable), sibling};
}

}  // namespace torch_ort::backend
