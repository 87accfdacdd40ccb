#include "runtime/ort/tile_ops.h"

#include <algorithm>
#include <cmath>
#include <cstring>

// There is no fused multiply-add in either version, so both round alike.
#if defined(__x86_64__) && !defined(__clang__)
#define TORCH_ORT_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define TORCH_ORT_VECTORIZED
#endif

namespace torch_ort::runtime::ort {
namespace {

using graph::DType;
using graph::Op;
using Bool = uint8_t;

template <class Action>
void with_type(DType dtype, const Action& action) {
  switch (dtype) {
    case DType::Bool: return action(Bool{});
    case DType::Int32: return action(int32_t{});
    case DType::Int64: return action(int64_t{});
    case DType::Float32: return action(float{});
    default: return action(double{});
  }
}

template <class Result, class Function, class... Operands>
void map(int64_t count, void* tile, const Function& function, const Operands*... operands) {
  auto* __restrict result = static_cast<Result*>(tile);
  for (int64_t i = 0; i < count; ++i) result[i] = static_cast<Result>(function(operands[i]...));
}

template <class T>
void compute(Op op, const std::array<const void*, 3>& data, int64_t count, void* tile) {
  const auto* x = static_cast<const T*>(data[0]);
  const auto* y = static_cast<const T*>(data[1]);
  const auto unary = [&](auto function) { map<T>(count, tile, function, x); };
  const auto binary = [&](auto function) { map<T>(count, tile, function, x, y); };
  const auto compare = [&](auto function) { map<Bool>(count, tile, function, x, y); };
  switch (op) {
    case Op::Abs: return unary([](T a) { return std::abs(a); });
    case Op::Neg: return unary([](T a) { return -a; });
    case Op::Sqrt: return unary([](T a) { return std::sqrt(a); });
    case Op::Relu: return unary([](T a) { return a < 0 ? 0 : a; });
    case Op::Not: return unary([](T a) { return a == 0; });
    case Op::IsNaN: return map<Bool>(count, tile, [](T a) { return std::isnan(a); }, x);
    case Op::Add: return binary([](T a, T b) { return a + b; });
    case Op::Sub: return binary([](T a, T b) { return a - b; });
    case Op::Mul: return binary([](T a, T b) { return a * b; });
    case Op::Div: return binary([](T a, T b) { return a / b; });
    case Op::Max: return binary([](T a, T b) { return (b > a) | std::isnan(b) ? b : a; });
    case Op::Min: return binary([](T a, T b) { return (b < a) | std::isnan(b) ? b : a; });
    case Op::And: return compare([](T a, T b) { return (a != 0) & (b != 0); });
    case Op::Or: return compare([](T a, T b) { return (a != 0) | (b != 0); });
    case Op::Xor: return compare([](T a, T b) { return (a != 0) ^ (b != 0); });
    case Op::Equal: return compare([](T a, T b) { return a == b; });
    case Op::Less: return compare([](T a, T b) { return a < b; });
    case Op::LessOrEqual: return compare([](T a, T b) { return a <= b; });
    default:
      map<T>(
          count, tile, [](Bool condition, T a, T b) { return condition != 0 ? a : b; },
          static_cast<const Bool*>(data[0]), y, static_cast<const T*>(data[2]));
  }
}

void convert(DType from, DType to, const void* data, int64_t count, void* tile) {
  with_type(from, [&]<class From>(From) {
    with_type(to, [&]<class To>(To) {
      const auto* x = static_cast<const From*>(data);
      if constexpr (std::is_same_v<From, Bool> || std::is_same_v<To, Bool>) {
        map<To>(count, tile, [](From a) { return a != 0; }, x);
      } else {
        map<To>(count, tile, [](From a) { return a; }, x);
      }
    });
  });
}

// As the body of Op::Philox. A block gives four numbers, and the tile has room for the spare ones.
void draw(uint64_t seed, uint64_t offset, uint64_t first, int64_t count, float* __restrict tile) {
  const auto skipped = static_cast<int64_t>(first % 4);
  for (int64_t i = 0; i < (skipped + count + 3) / 4; ++i) {
    const uint64_t block = first / 4 + i;
    auto c0 = static_cast<uint32_t>(block);
    auto c1 = static_cast<uint32_t>(block >> 32);
    auto c2 = static_cast<uint32_t>(offset);
    auto c3 = static_cast<uint32_t>(offset >> 32);
#pragma GCC unroll 10
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t product0 = uint64_t{c0} * 0xD2511F53U;
      const uint64_t product2 = uint64_t{c2} * 0xCD9E8D57U;
      c0 = static_cast<uint32_t>(product2 >> 32) ^ c1 ^
           (static_cast<uint32_t>(seed) + round * 0x9E3779B9U);
      c1 = static_cast<uint32_t>(product2);
      c2 = static_cast<uint32_t>(product0 >> 32) ^ c3 ^
           (static_cast<uint32_t>(seed >> 32) + round * 0xBB67AE85U);
      c3 = static_cast<uint32_t>(product0);
    }
    const std::array words{c0, c1, c2, c3};
    for (int64_t lane = 0; lane < 4; ++lane) {
      tile[4 * i + lane] = static_cast<float>(static_cast<int32_t>(words[lane] >> 8)) * 0x1p-24F;
    }
  }
  if (skipped != 0) std::memmove(tile, tile + skipped, count * sizeof(float));
}

// Separate lanes let the compiler vectorize without leave to reorder floating-point arithmetic.
template <class Combine>
float fold(const float* x, int64_t count, float start, const Combine& combine) {
  constexpr int64_t kLanes = 32;
  int64_t done = 0;
  if (count >= kLanes) {
    std::array<float, kLanes> lanes;
    std::copy_n(x, kLanes, lanes.begin());
    for (done = kLanes; done + kLanes <= count; done += kLanes) {
#pragma GCC unroll 1
      for (int64_t lane = 0; lane < kLanes; ++lane)
        lanes[lane] = combine(lanes[lane], x[done + lane]);
    }
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
      for (int64_t lane = 0; lane < half; ++lane)
        lanes[lane] = combine(lanes[lane], lanes[lane + half]);
    }
    start = combine(start, lanes[0]);
  }
  for (; done < count; ++done) start = combine(start, x[done]);
  return start;
}

// NaN beats every number, and of equals the first one wins.
template <class IsBetter>
void find_extremum(const float* x, int64_t done, int64_t count, bool wants_position,
                   Partial& partial, const IsBetter& is_better) {
  const float best =
      fold(x, count, x[0], [&](float a, float b) { return is_better(b, a) | (b != b) ? b : a; });
  const auto earlier = static_cast<float>(partial.value);
  if (done > 0 && (earlier != earlier || !(is_better(best, earlier) || best != best))) return;
  partial.value = best;
  if (!wants_position) return;
  partial.position =
      done + (std::find_if(x, x + count, [best](float a) { return a == best || a != a; }) - x);
}

}  // namespace

TORCH_ORT_VECTORIZED void compute_tile(Op op, DType dtype, const TileOperands& operands,
                                       int64_t first, int64_t count, void* result) {
  if (op == Op::Cast) return convert(operands.dtype, dtype, operands.data[0], count, result);
  if (op == Op::Philox) {
    const auto word = [&](size_t index) {
      return *static_cast<const uint64_t*>(operands.data[index]);
    };
    return draw(word(0), word(1), first, count, static_cast<float*>(result));
  }
  with_type(operands.dtype, [&]<class T>(T) { compute<T>(op, operands.data, count, result); });
}

TORCH_ORT_VECTORIZED void fill_tile(const void* element, int64_t bytes, int64_t count,
                                    void* result) {
  const auto fill = [&]<class T>(T value) {
    std::memcpy(&value, element, sizeof(T));
    std::fill_n(static_cast<T*>(result), count, value);
  };
  if (bytes == 1) return fill(Bool{});
  return bytes == 4 ? fill(int32_t{}) : fill(int64_t{});
}

TORCH_ORT_VECTORIZED void reduce_tile(Op op, const float* x, int64_t done, int64_t count,
                                      Partial& partial) {
  if (op == Op::ReduceSum) {
    partial.value = (done > 0 ? partial.value : 0) + fold(x, count, 0, std::plus<>());
  } else if (op == Op::ReduceMax || op == Op::ArgMax) {
    find_extremum(x, done, count, op == Op::ArgMax, partial, std::greater<>());
  } else {
    find_extremum(x, done, count, op == Op::ArgMin, partial, std::less<>());
  }
}

}  // namespace torch_ort::runtime::ort
