// Each transform is one of a line, which is applied down the columns and then along the rows.

#include <functional>

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

template <size_t Count>
using Line = std::array<Floats, Count>;

Line<4> filter_line(const Line<3>& g) {
  return {g[0], (g[0] + g[2] + g[1]) * 0.5F, (g[0] + g[2] - g[1]) * 0.5F, g[2]};
}

Line<4> patch_line(const Line<4>& d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}

Line<2> pixel_line(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }

// `get` and `put` take the index of an element of their square.
template <size_t From, size_t To, Line<To> (*Along)(const Line<From>&), class Get, class Put>
void transform(const Get& get, const Put& put) {
  std::array<Line<From>, To> half;
  unroll<From>([&](auto column) {
    Line<From> given;
    unroll<From>([&](auto row) { given[row] = get(row * From + column); });
    const Line<To> made = Along(given);
    unroll<To>([&](auto row) { half[row][column] = made[row]; });
  });
  unroll<To>([&](auto row) {
    const Line<To> made = Along(half[row]);
    unroll<To>([&](auto column) { put(row * To + column, made[column]); });
  });
}

[[gnu::flatten]] int64_t from_filters(const float* taps, int64_t tap_step, int64_t count, float* to,
                                      int64_t step) {
  Words zeros{};
  for (int64_t i = 0; i < count; i += kLanes) {
    transform<3, 4, filter_line>(
        [&](int64_t tap) {
          const Floats x = load(taps + tap * tap_step + i);
          zeros -= x == 0;  // true is -1
          return x;
        },
        [&](int64_t matrix, Floats x) { store(to + matrix * step + i, x); });
  }
  return fold_lanes<int32_t>(zeros, std::plus<>());
}

[[gnu::flatten]] void from_patch(const WinogradKernels::Patch& pixels, int64_t channels, float* to,
                                 int64_t step) {
  for_each_vector(channels, [&](int64_t i, auto... lanes) {
    transform<4, 4, patch_line>(
        [&](int64_t pixel) { return load(pixels[pixel] + i, lanes...); },
        [&](int64_t matrix, Floats x) { store(to + matrix * step + i, x, lanes...); });
  });
}

[[gnu::flatten]] bool to_pixels(const float* from, int64_t step, int64_t channels,
                                const WinogradKernels::Corners& pixels) {
  Floats zeros{};
  for_each_vector(channels, [&](int64_t i, auto... lanes) {
    Floats sum{};
    transform<4, 2, pixel_line>(
        [&](int64_t matrix) { return load(from + matrix * step + i, lanes...); },
        [&](int64_t pixel, Floats x) {
          store(pixels[pixel] + i, x, lanes...);
          sum += x;
        });
    zeros += sum * 0;
  });
  return fold_lanes<float>(zeros, std::plus<>()) == 0;
}

}  // namespace

WinogradKernels winograd_kernels() { return {from_filters, from_patch, to_pixels}; }

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
