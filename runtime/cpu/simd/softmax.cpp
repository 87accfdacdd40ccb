// What lies between the products of attention.

#include <functional>
#include <limits>

#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

Floats first_lanes(int64_t count, Floats x, float others) {
  return lane_numbers<int32_t>() < static_cast<int32_t>(count) ? x : splat(others);
}

// A NaN is passed over here, and spoils its row through the total.
float peak_of(const float* row, int64_t count) {
  std::array peaks{splat(kHidden), splat(kHidden)};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    unroll<2>([&](auto v) { peaks[v] = greater_or_second(load(row + i + v * kLanes), peaks[v]); });
  }
  for (; i < count; i += kLanes) {
    peaks[0] = greater_or_second(first_lanes(count - i, load(row + i), kHidden), peaks[0]);
  }
  return fold_lanes<float>(greater_or_second(peaks[0], peaks[1]),
                           [](auto a, auto b) { return a > b ? a : b; });
}

[[gnu::flatten]] void exponentiate(const Scores& scores, float* peaks, float* totals) {
  const auto [data, row_step, extent, first_visible] = scores;
  for (int64_t i = 0; i < extent.rows; ++i) {
    const float peak = peak_of(data + i * row_step, std::min(extent.columns, first_visible + i));
    peaks[i] = peak == kHidden ? 0 : peak;
  }
  for (int64_t i = 0; i < extent.rows; ++i) {
    float* row = data + i * row_step;
    const int64_t visible = std::min(extent.columns, first_visible + i);
    const float peak = peaks[i];
    Floats total{};
    const auto put = [&](int64_t column, Floats score) {
      const Floats power = falling_exp(score - peak);
      store(row + column, power);
      total += power;
    };
    int64_t column = 0;
    for (; column + kLanes <= visible; column += kLanes) put(column, load(row + column));
    if (column < visible) {
      put(column, first_lanes(visible - column, load(row + column), kHidden));
      column += kLanes;
    }
    for (; column < extent.columns; column += kLanes) store(row + column, Floats{});
    totals[i] = fold_lanes<float>(total, std::plus<>());
  }
}

[[gnu::flatten]] void differentiate(const Scores& powers, const float* totals, float* gradients) {
  const auto [data, row_step, extent, first_visible] = powers;
  for (int64_t i = 0; i < extent.rows; ++i) {
    float* row = data + i * row_step;
    float* gradient = gradients + i * row_step;
    const float share = totals[i] == 0 ? 0 : 1 / totals[i];
    Floats sum{};
    for_each_vector(extent.columns, [&](int64_t j, auto... lanes) {
      sum += load(row + j) * load(gradient + j, lanes...);
    });
    const float mean = fold_lanes<float>(sum, std::plus<>()) * share;
    for_each_vector(extent.columns, [&](int64_t j, auto... lanes) {
      const Floats weights = load(row + j) * share;
      store(row + j, weights);
      store(gradient + j, weights * (load(gradient + j, lanes...) - mean));
    });
  }
}

}  // namespace

SoftmaxKernels softmax_kernels() { return {exponentiate, differentiate}; }

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
