#pragma once

#include <array>
#include <bitset>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "runtime/graph/dim.h"

namespace torch_ort::graph {

// The sizes of one plan: all that lowering and planning computed from the integers of a call, and a
// guard for each thing that they found out about them.
//
// It is made from samples, which are the integers of several calls. An integer that is the same in
// all is a number. The others are symbols, and those that are equal in every sample are one symbol.
// Each entry has its value in every sample, so no algebra is needed to see what tends to hold.
class SizeTable {
 public:
  static constexpr size_t kMostSamples = 8;

  enum class Relation : uint8_t { Equal, Unequal, Less, AtMost };

  // The first sample is the present call, which every guard holds for.
  explicit SizeTable(std::span<const Ints> samples);
  SizeTable(const SizeTable&) = delete;
  SizeTable& operator=(const SizeTable&) = delete;

  // While a plan is made.

  Shape integers();
  Dim combine(Dim::Kind kind, const Dim& a, const Dim& b);
  // The answer for the present call, with a guard. Samples with the other answer no longer count.
  bool decide(Relation relation, const Dim& a, const Dim& b);
  int64_t fix(const Dim& dim);
  // True, with a guard, if it holds in every sample. Otherwise false, with none.
  bool assume(Relation relation, const Dim& a, const Dim& b);
  // Its greatest value in any sample. This leaves no guard.
  int64_t greatest(const Dim& dim) const;
  // Ends the making of the plan. A question after this is an internal error.
  void seal();

  // Once it is sealed.

  // The value of each entry, unless these integers fail a guard.
  std::optional<Ints> evaluate(std::span<const int64_t> integers) const;
  // The first guard that they fail, in words.
  std::string describe_failure(std::span<const int64_t> integers) const;
  bool has_symbols() const { return symbol_count_ != 0; }
  size_t bytes() const;

 private:
  using Samples = std::array<int64_t, kMostSamples>;

  // A Number is `a`, and a Symbol is the integer at index `a`. Other kinds combine two entries.
  struct Entry {
    Dim::Kind kind;
    int64_t a;
    int64_t b;

    auto operator<=>(const Entry&) const = default;
  };

  struct Guard {
    Relation relation;
    int64_t a;
    int64_t b;
  };

  int64_t add(const Entry& entry, const Samples& samples);
  int64_t entry_of(const Dim& dim);
  Samples samples_of(const Dim& dim) const;
  std::bitset<kMostSamples> test(Relation relation, const Dim& a, const Dim& b) const;
  void guard(Relation relation, const Dim& a, const Dim& b);
  Ints values_at(std::span<const int64_t> integers, size_t count) const;
  std::optional<size_t> find_unexpected(std::span<const int64_t> integers,
                                        const Ints& values) const;
  const Guard* find_failed(const Ints& values) const;
  std::string text_of(int64_t entry, int depth, std::set<int64_t>& symbols) const;

  std::vector<Entry> entries_;
  std::vector<int32_t> integer_entries_;  // which are the first `leaf_count_` entries
  size_t leaf_count_ = 0;
  size_t symbol_count_ = 0;
  std::vector<Guard> guards_;

  // These are dropped when it is sealed.
  std::vector<Samples> samples_;  // by entry
  std::bitset<kMostSamples> counted_;
  std::map<Entry, int64_t> known_entries_;
  std::set<std::tuple<Relation, int64_t, int64_t>> known_guards_;
};

// Null unless one of them is tracked.
inline SizeTable* table_of(const Dim& a, const Dim& b) {
  return a.table() != nullptr ? a.table() : b.table();
}

}  // namespace torch_ort::graph
