#include "runtime/graph/size_table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/graph/ensure.h"

namespace torch_ort::graph {
namespace {

using Kind = Dim::Kind;
using Relation = SizeTable::Relation;

bool holds(Relation relation, int64_t a, int64_t b) {
  switch (relation) {
    case Relation::Equal: return a == b;
    case Relation::Unequal: return a != b;
    case Relation::Less: return a < b;
    default: return a <= b;
  }
}

}  // namespace

SizeTable::SizeTable(std::span<const Ints> samples) {
  ensure(!samples.empty() && samples.size() <= kMostSamples, "a size table needs a few samples");
  counted_.set();
  std::map<Samples, int64_t> leaves;
  for (int64_t index = 0; index < std::ssize(samples[0]); ++index) {
    Samples values{};
    for (size_t i = 0; i < kMostSamples; ++i) values.at(i) = samples[i % samples.size()][index];
    const auto [leaf, is_new] = leaves.emplace(values, std::ssize(entries_));
    if (is_new) {
      const bool moves = std::ranges::min(values) != std::ranges::max(values);
      add(moves ? Entry{Kind::Symbol, index, 0} : Entry{Kind::Number, values[0], 0}, values);
      symbol_count_ += static_cast<size_t>(moves);
    }
    integer_entries_.push_back(static_cast<int32_t>(leaf->second));
  }
  leaf_count_ = entries_.size();
}

Shape SizeTable::integers() {
  Shape integers;
  integers.reserve(integer_entries_.size());
  for (const int32_t index : integer_entries_) {
    const Entry& entry = entries_[index];
    integers.push_back(entry.kind == Kind::Number ? Dim(entry.a) : Dim(*this, index));
  }
  return integers;
}

int64_t SizeTable::add(const Entry& entry, const Samples& samples) {
  const auto [known, is_new] = known_entries_.try_emplace(entry, std::ssize(entries_));
  if (is_new) {
    entries_.push_back(entry);
    samples_.push_back(samples);
  }
  return known->second;
}

int64_t SizeTable::entry_of(const Dim& dim) {
  return dim.is_number() ? add({Kind::Number, dim.number(), 0}, samples_of(dim))
                         : dim.symbol_index();
}

SizeTable::Samples SizeTable::samples_of(const Dim& dim) const {
  ensure(counted_.any(), "a size was looked at after its plan was made");
  if (dim.table() == this) return samples_[dim.symbol_index()];
  Samples samples{};
  samples.fill(dim.number());
  return samples;
}

Dim SizeTable::combine(Kind kind, const Dim& a, const Dim& b) {
  Samples samples = samples_of(a);
  std::ranges::transform(samples, samples_of(b), samples.begin(),
                         [kind](int64_t x, int64_t y) { return Dim::apply(kind, x, y); });
  return {*this, add({kind, entry_of(a), entry_of(b)}, samples)};
}

std::bitset<SizeTable::kMostSamples> SizeTable::test(Relation relation, const Dim& a,
                                                     const Dim& b) const {
  const Samples left = samples_of(a);
  const Samples right = samples_of(b);
  std::bitset<kMostSamples> passed;
  for (size_t i = 0; i < kMostSamples; ++i) passed[i] = holds(relation, left.at(i), right.at(i));
  return passed;
}

void SizeTable::guard(Relation relation, const Dim& a, const Dim& b) {
  const Guard guard{relation, entry_of(a), entry_of(b)};
  if (guard.a != guard.b && known_guards_.emplace(relation, guard.a, guard.b).second) {
    guards_.push_back(guard);
  }
}

bool SizeTable::decide(Relation relation, const Dim& a, const Dim& b) {
  constexpr std::array kOpposites{Relation::Unequal, Relation::Equal, Relation::AtMost,
                                  Relation::Less};
  const auto passed = test(relation, a, b);
  counted_ &= passed[0] ? passed : ~passed;
  if (passed[0]) {
    guard(relation, a, b);
  } else {
    guard(kOpposites.at(static_cast<size_t>(relation)), b, a);
  }
  return passed[0];
}

int64_t SizeTable::fix(const Dim& dim) {
  const int64_t present = samples_of(dim)[0];
  decide(Relation::Equal, dim, present);
  return present;
}

bool SizeTable::assume(Relation relation, const Dim& a, const Dim& b) {
  if ((counted_ & ~test(relation, a, b)).any()) return false;
  guard(relation, a, b);
  return true;
}

int64_t SizeTable::greatest(const Dim& dim) const {
  const Samples samples = samples_of(dim);
  int64_t greatest = samples[0];
  for (size_t i = 1; i < kMostSamples; ++i) {
    if (counted_[i]) greatest = std::max(greatest, samples.at(i));
  }
  return greatest;
}

void SizeTable::seal() {
  counted_.reset();
  samples_ = std::vector<Samples>();
  known_entries_.clear();
  known_guards_.clear();
}

Ints SizeTable::values_at(std::span<const int64_t> integers, size_t count) const {
  Ints values;
  values.reserve(count);
  for (const auto& [kind, a, b] : std::span(entries_).first(count)) {
    if (kind == Kind::Number || kind == Kind::Symbol) {
      values.push_back(kind == Kind::Number ? a : integers[a]);
    } else {
      values.push_back(Dim::apply(kind, values[a], values[b]));
    }
  }
  return values;
}

std::optional<size_t> SizeTable::find_unexpected(std::span<const int64_t> integers,
                                                 const Ints& values) const {
  for (size_t i = 0; i < integers.size(); ++i) {
    if (integers[i] != values[integer_entries_[i]]) return i;
  }
  return std::nullopt;
}

const SizeTable::Guard* SizeTable::find_failed(const Ints& values) const {
  for (const Guard& guard : guards_) {
    if (!holds(guard.relation, values[guard.a], values[guard.b])) return &guard;
  }
  return nullptr;
}

std::optional<Ints> SizeTable::evaluate(std::span<const int64_t> integers) const {
  if (find_unexpected(integers, values_at(integers, leaf_count_))) return std::nullopt;
  Ints values = values_at(integers, entries_.size());
  if (find_failed(values) != nullptr) return std::nullopt;
  return values;
}

std::string SizeTable::text_of(int64_t entry, int depth, std::set<int64_t>& symbols) const {
  constexpr int kDeepest = 6;
  const auto& [kind, a, b] = entries_[entry];
  if (kind == Kind::Number) return std::to_string(a);
  if (kind == Kind::Symbol) return fmt::format("s{}", *symbols.insert(entry).first);
  if (depth == kDeepest) return "...";
  const std::string left = text_of(a, depth + 1, symbols);
  if (kind == Kind::PowerOfTwo) return fmt::format("power_of_two({})", left);
  const std::string right = text_of(b, depth + 1, symbols);
  if (kind == Kind::Min || kind == Kind::Max) {
    return fmt::format("{}({}, {})", kind == Kind::Min ? "min" : "max", left, right);
  }
  if (kind == Kind::Add) return fmt::format("({} + {})", left, right);
  return fmt::format("({} {} {})", left, kind == Kind::Mul ? "*" : "//", right);
}

std::string SizeTable::describe_failure(std::span<const int64_t> integers) const {
  const Ints values = values_at(integers, entries_.size());
  if (const auto index = find_unexpected(integers, values)) {
    const int32_t entry = integer_entries_[*index];
    if (entries_[entry].kind == Kind::Number) {
      return fmt::format("the guard that a size stays {} failed: it is {}", values[entry],
                         integers[*index]);
    }
    return fmt::format("the guard that two sizes stay equal failed: they are {} and {}",
                       values[entry], integers[*index]);
  }
  const Guard* failed = find_failed(values);
  ensure(failed != nullptr, "no guard has failed");
  constexpr std::array kSigns{"==", "!=", "<", "<="};
  std::set<int64_t> symbols;
  const std::string left = text_of(failed->a, 0, symbols);
  const std::string right = text_of(failed->b, 0, symbols);
  std::vector<std::string> given;
  given.reserve(symbols.size());
  for (const int64_t symbol : symbols)
    given.push_back(fmt::format("s{} = {}", symbol, values[symbol]));
  return fmt::format("the guard {} {} {} failed, with {}", left,
                     kSigns.at(static_cast<size_t>(failed->relation)), right,
                     fmt::join(given, ", "));
}

size_t SizeTable::bytes() const {
  return entries_.capacity() * sizeof(Entry) + guards_.capacity() * sizeof(Guard) +
         integer_entries_.capacity() * sizeof(int32_t);
}

}  // namespace torch_ort::graph
