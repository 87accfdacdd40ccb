// Loops over chosen rows of a table: the sum of an embedding bag, and attention for one query. The
// other operand stays in registers while the rows stream past.

#include <functional>

#include "runtime/cpu/simd/narrow.h"
#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kRowsAhead = 16;
constexpr int64_t kVectorsAtOnce = 4;

// `count` is left out for whole vectors.
template <int64_t Vectors, class T, class... Count>
void sum_columns(const Bag& bag, int64_t column, Count... count) {
  const T* table = static_cast<const T*>(bag.table.address) + column;
  const int64_t* rows = bag.rows.data();
  std::array<Floats, Vectors> sums{};
  for (int64_t i = 0; i < std::ssize(bag.rows); ++i) {
    const T* row = table + rows[i] * bag.row_step;
    const T* upcoming = table + rows[std::min(i + kRowsAhead, bag.readable - 1)] * bag.row_step;
    const float factor = bag.factors != nullptr ? bag.factors[i] : 1;
    unroll<Vectors>([&](auto v) {
      __builtin_prefetch(upcoming + v * kLanes);
      sums[v] += widened(row + v * kLanes, count...) * factor;
    });
  }
  unroll<Vectors>([&](auto v) { store(bag.sum + column + v * kLanes, sums[v], count...); });
}

template <int64_t Vectors, class T, class... Count>
void score_columns(const Bag& bag, float* products, int64_t column, Count... count) {
  const T* table = static_cast<const T*>(bag.table.address) + column;
  const int64_t* rows = bag.rows.data();
  std::array<Floats, Vectors> query;
  unroll<Vectors>([&](auto v) { query[v] = load(bag.sum + column + v * kLanes, count...); });
  for (int64_t i = 0; i < std::ssize(bag.rows); ++i) {
    const T* row = table + rows[i] * bag.row_step;
    const T* upcoming = table + rows[std::min(i + kRowsAhead, bag.readable - 1)] * bag.row_step;
    Floats sum{};
    unroll<Vectors>([&](auto v) {
      __builtin_prefetch(upcoming + v * kLanes);
      sum += widened(row + v * kLanes, count...) * query[v];
    });
    products[i] += fold_lanes<float>(sum, std::plus<>());
  }
}

// Calls `action` with a number of vectors, the table's type, a first column and perhaps a count.
template <class Action>
void for_each_group_of_columns(const Bag& bag, const Action& action) {
  with_stored_type(bag.table.dtype, [&](auto* null) {
    int64_t i = 0;
    for (; i + kVectorsAtOnce * kLanes <= bag.width; i += kVectorsAtOnce * kLanes)
      action(std::integral_constant<int64_t, kVectorsAtOnce>(), null, i);
    for (; i < bag.width; i += kLanes)
      action(std::integral_constant<int64_t, 1>(), null, i, std::min(kLanes, bag.width - i));
  });
}

}  // namespace

void sum_bag(const Bag& bag) {
  for_each_group_of_columns(bag, [&]<class T>(auto vectors, T* /*null*/, auto... columns) {
    sum_columns<vectors, T>(bag, columns...);
  });
}

void score_bag(const Bag& bag, float* products) {
  for_each_group_of_columns(bag, [&]<class T>(auto vectors, T* /*null*/, auto... columns) {
    score_columns<vectors, T>(bag, products, columns...);
  });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
