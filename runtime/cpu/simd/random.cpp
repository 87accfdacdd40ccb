// The same numbers as the body of Op::Philox. A block of the stream has four of them.

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// Each lane has a 32-bit word in its low half. What its high half holds makes no difference.
using Longs = Vector<uint64_t>;
using Blocks = std::array<Longs, 4>;
constexpr int64_t kBlocksAtOnce = kLanesOf<uint64_t>;

// The compiler would multiply all 64 bits.
Longs wide_product(Longs words, uint32_t factor) {
  const Longs factors = splat<uint64_t>(factor);
#if defined(__AVX512F__)
  return std::bit_cast<Longs>(
      _mm512_maskz_mul_epu32(0xff, std::bit_cast<__m512i>(words), std::bit_cast<__m512i>(factors)));
#elif defined(__AVX2__)
  return std::bit_cast<Longs>(
      _mm256_mul_epu32(std::bit_cast<__m256i>(words), std::bit_cast<__m256i>(factors)));
#else
  return (words & UINT32_MAX) * factors;
#endif
}

class Stream {
 public:
  Stream(const Instruction& instruction, const Frame& frame)
      : seed_(*frame.operand<const uint64_t>(instruction, 0).data),
        offset_(*frame.operand<const uint64_t>(instruction, 1).data) {}

  // Several at once, since each round waits for the last.
  template <size_t Count>
  std::array<Blocks, Count> blocks_at(const std::array<Longs, Count>& counters) const {
    std::array<Blocks, Count> all;
    unroll<Count>([&](auto i) {
      all[i] = {counters[i], counters[i] >> 32, splat(offset_), splat(offset_ >> 32)};
    });
    for (uint64_t round = 0; round < 10; ++round) {
      unroll<Count>([&](auto i) {
        const Longs first = wide_product(all[i][0], 0xD2511F53U);
        const Longs second = wide_product(all[i][2], 0xCD9E8D57U);
        all[i] = {second >> 32 ^ all[i][1] ^ (seed_ + round * 0x9E3779B9U), second,
                  first >> 32 ^ all[i][3] ^ ((seed_ >> 32) + round * 0xBB67AE85U), first};
      });
    }
    return all;
  }

 private:
  uint64_t seed_;
  uint64_t offset_;
};

Floats uniform(Vector<uint32_t> words) {
  return __builtin_convertvector(std::bit_cast<Words>(words >> 8), Floats) * 0x1p-24F;
}

// The numbers of half of the blocks, in their order.
template <size_t First>
Floats numbers_of(const Blocks& blocks) {
  const Longs early = (blocks[0] & UINT32_MAX) | blocks[1] << 32;
  const Longs late = (blocks[2] & UINT32_MAX) | blocks[3] << 32;
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) {
    return uniform(std::bit_cast<Vector<uint32_t>>(
        __builtin_shufflevector(early, late, (First + Lane / 2 + Lane % 2 * kBlocksAtOnce)...)));
  }(std::make_index_sequence<kBlocksAtOnce>());
}

}  // namespace

[[gnu::flatten]] void draw_along(const Instruction& instruction, Frame& frame) {
  constexpr int64_t kGroups = kVectorBytes == 64 ? 4 : 2;
  constexpr int64_t kNumbers = kGroups * 2 * kLanes;
  auto [rows, columns] = frame.extent(instruction.form);
  const Stream stream(instruction, frame);
  const Spot spot = frame.locate(instruction);
  const Tile<float> result = frame.result<float>(instruction);
  if (spot.row_step == columns && result.row_step == columns) columns *= std::exchange(rows, 1);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = spot.first + row * spot.row_step;
    for (int64_t i = -(first % 4); i < columns; i += kNumbers) {
      std::array<Longs, kGroups> counters;
      unroll<kGroups>([&](auto group) {
        counters[group] = lane_numbers<uint64_t>() + ((first + i) / 4 + group * kBlocksAtOnce);
      });
      const auto blocks = stream.blocks_at(counters);
      const bool is_whole = i >= 0 && i + kNumbers <= columns;
      std::array<float, kNumbers> spare;
      float* numbers = is_whole ? result.row(row) + i : spare.data();
      unroll<kGroups>([&](auto group) {
        store(numbers + 2 * group * kLanes, numbers_of<0>(blocks[group]));
        store(numbers + (2 * group + 1) * kLanes, numbers_of<kBlocksAtOnce / 2>(blocks[group]));
      });
      if (is_whole) continue;
      const int64_t begin = std::max<int64_t>(i, 0);
      std::copy_n(numbers + (begin - i), std::min(columns, i + kNumbers) - begin,
                  result.row(row) + begin);
    }
  }
}

void draw_at(const Instruction& instruction, Frame& frame) {
  const Stream stream(instruction, frame);
  const auto row = [&](int64_t count, float* result, const uint64_t* positions) {
    for (int64_t i = 0; i < count; i += kBlocksAtOnce) {
      const int64_t lanes = std::min(kBlocksAtOnce, count - i);
      const Longs at = load(positions + i, lanes);
      const Blocks blocks = stream.blocks_at(std::array{at / 4})[0];
      const auto is_odd = (at & 1) != 0;
      const Longs words =
          (at & 2) != 0 ? (is_odd ? blocks[3] : blocks[2]) : (is_odd ? blocks[1] : blocks[0]);
      const Floats numbers = uniform(std::bit_cast<Vector<uint32_t>>(words));
      for (int64_t lane = 0; lane < lanes; ++lane) result[i + lane] = numbers[2 * lane];
    }
  };
  for_each_row<float>(instruction, frame, row, Operand<uint64_t>(instruction, frame, 2));
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
