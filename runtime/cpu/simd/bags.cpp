// The sum of one embedding bag, which stays in registers while its rows stream past.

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

}  // namespace

void sum_bag(const Bag& bag) {
  with_stored_type(bag.table.dtype, [&]<class T>(T* /*null*/) {
    int64_t i = 0;
    for (; i + kVectorsAtOnce * kLanes <= bag.width; i += kVectorsAtOnce * kLanes)
      sum_columns<kVectorsAtOnce, T>(bag, i);
    for (; i < bag.width; i += kLanes) sum_columns<1, T>(bag, i, std::min(kLanes, bag.width - i));
  });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
