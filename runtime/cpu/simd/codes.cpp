// Quantized weights, as floats.

#include "runtime/cpu/simd/codes.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// `level_of` takes a vector of unpacked codes.
template <class LevelOf>
void dequantize_with(const CodedRows& rows, int64_t first, int64_t count, float* to, int64_t step,
                     LevelOf level_of) {
  constexpr int64_t kPiece = 1024;
  const int64_t shift = rows.block_shift;
  std::array<uint8_t, kPiece> bytes;
  for (int64_t row = 0; row < rows.count; ++row, to += step) {
    for (int64_t start = 0; start < count; start += kPiece) {
      const int64_t end = std::min(count, start + kPiece);
      unpack(rows, row, first + start, end - start, bytes.data());
      for (int64_t k = start; k < end;) {
        const int64_t block = (first + k) >> shift;
        const float scale = rows.scales[row * rows.blocks + block];
        const float zero = rows.zeros != nullptr ? rows.zeros[row * rows.blocks + block] : 0;
        for (const int64_t stop = std::min(end, ((block + 1) << shift) - first); k < stop;
             k += kLanes) {
          store(to + k,
                (level_of(zero_extended<int32_t>(&bytes[k - start], kLanes)) - zero) * scale);
        }
      }
    }
  }
}

void dequantize(const CodedRows& rows, int64_t first, int64_t count, float* to, int64_t step) {
  const graph::CodeFormat& format = *rows.format;
  if (format.has_integer_levels) {
    const int32_t excess = format.bits == 4 ? kNibbleExcess : kByteExcess;
    dequantize_with(rows, first, count, to, step,
                    [=](Words codes) { return __builtin_convertvector(codes - excess, Floats); });
  } else {
    dequantize_with(rows, first, count, to, step, [levels = Levels(format)](Words codes) {
      return levels.of_lowest_bits(codes);
    });
  }
}

}  // namespace

void widen(Elements from, int64_t count, float* to) {
  with_stored_type(from.dtype, [&]<class T>(T* /*null*/) {
    const auto* source = static_cast<const T*>(from.address);
    for_each_vector(count, [&](int64_t i, auto... lanes) {
      store(to + i, widened(source + i, lanes...), lanes...);
    });
  });
}

CodeKernels code_kernels() {
  return {widen, arranged_width, arrange, multiply_few, multiply_rounded, round_tokens, dequantize};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
