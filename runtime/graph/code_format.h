#pragma once

// The ways in which a quantized weight stores its numbers, which are called codes.

#include <array>
#include <cstdint>
#include <string_view>

namespace torch_ort::graph {

// Each code stands for a level. A weight is (level - zero) * scale, with a zero and a scale for
// each block of its row.
struct CodeFormat {
  std::string_view name;
  int64_t bits;
  bool is_signed = false;      // otherwise an integer's level is its code less 2^(bits - 1)
  bool is_high_first = false;  // whether a byte has the first of its two codes in its high half
  bool has_integer_levels = true;
  std::array<float, 16> levels{};  // by code, if there are 4 bits
};

inline constexpr std::array kCodeFormats{
    CodeFormat{.name = "int8", .bits = 8, .is_signed = true},
    CodeFormat{.name = "uint8", .bits = 8},
    CodeFormat{.name = "uint4",
               .bits = 4,
               .levels{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}},
    // The code books of bitsandbytes: quantiles of the normal distribution, and a float of 4 bits.
    CodeFormat{.name = "nf4",
               .bits = 4,
               .is_high_first = true,
               .has_integer_levels = false,
               .levels{-1, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
                       -0.091050036F, 0, 0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F,
                       0.44070983F, 0.562617F, 0.72295684F, 1}},
    CodeFormat{.name = "fp4",
               .bits = 4,
               .is_high_first = true,
               .has_integer_levels = false,
               .levels{0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, 0, -1.0F / 192,
                       -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F}},
};

// Null for an unknown name.
constexpr const CodeFormat* find_format(std::string_view name) {
  for (const CodeFormat& format : kCodeFormats) {
    if (format.name == name) return &format;
  }
  return nullptr;
}

}  // namespace torch_ort::graph
