// Quantized weights, as floats.

#include "runtime/cpu/simd/codes.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

void dequantize(const CodedRows& rows, int64_t first, int64_t count, float* to, int64_t step) {
  constexpr int64_t kPiece = 1024;
  const Levels levels(*rows.format);
  const bool has_nibbles = rows.format->bits == 4;
  std::array<uint8_t, kPiece> bytes;
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t k = 0; k < count; k += kLanes) {
      if (k % kPiece == 0) unpack(rows, row, first + k, std::min(kPiece, count - k), bytes.data());
      const Words codes = zero_extended<int32_t>(&bytes[k % kPiece], kLanes);
      Floats level = has_nibbles ? levels.of_lowest_bits(codes)
                                 : __builtin_convertvector(codes - int32_t{kByteExcess}, Floats);
      const int64_t block = row * rows.blocks + ((first + k) >> rows.block_shift);
      if (rows.zeros != nullptr) level -= rows.zeros[block];
      store(to + row * step + k, level * rows.scales[block]);
    }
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
