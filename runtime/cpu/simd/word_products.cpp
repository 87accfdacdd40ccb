// Products of bfloat16 and of bytes.

#include "runtime/cpu/simd/blocks.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

template <class Products>
void multiply_strips(const BlockProduct& product, const int32_t* offsets_of_columns = nullptr) {
  for (int64_t row = 0; row < product.extent.rows; row += kBlockRows) {
    Strip<Products> strip(product, row);
    strip.offsets_of_columns = offsets_of_columns;
    strip.multiply(product.extent.columns);
  }
}

// Each strip of `a` is widened once, for all the panels.
template <>
void multiply_strips<WidenedProducts>(const BlockProduct& product,
                                      const int32_t* offsets_of_columns) {
  constexpr int64_t kMostDepth = BlockProduct::kMostDepth;
  static constexpr auto kWordOffsets = [] {
    std::array<int64_t, kMostDepth> offsets{};
    for (int64_t k = 0; k < kMostDepth; ++k) offsets[k] = 4 * k;
    return offsets;
  }();
  const int64_t* columns = product.a.columns;
  std::array<bool, kMostDepth / kLanes> is_contiguous{};  // of each vector of words
  for (int64_t k = 0; k + kLanes <= product.depth; k += kLanes) {
    const auto has_gap = [](int64_t first, int64_t next) { return next != first + 4; };
    is_contiguous[k / kLanes] =
        std::adjacent_find(columns + k, columns + k + kLanes, has_gap) == columns + k + kLanes;
  }
  const auto load_words = [&](const uint8_t* row, int64_t k) {
    if (is_contiguous[k / kLanes]) return load_bytes(row + columns[k]);
    std::array<int32_t, kLanes> words{};
    for (int64_t lane = 0; lane < std::min(kLanes, product.depth - k); ++lane) {
      std::memcpy(&words[lane], row + columns[k + lane], 4);
    }
    return load(words.data());
  };
  BlockProduct widened = product;
  widened.a.columns = kWordOffsets.data();
  alignas(kVectorBytes) std::array<std::array<uint8_t, 2 * kPartStep + 512>, kBlockRows> rows;
  for (int64_t row = 0; row < product.extent.rows; row += kBlockRows) {
    Strip<WidenedProducts> strip(widened, row);
    for (int64_t i = 0; i < std::min(kBlockRows, product.extent.rows - row); ++i) {
      for (int64_t k = 0; k < product.depth; k += kLanes) {
        store_parts<WidenedProducts>(&rows[i][4 * k], load_words(strip.present[i], k));
      }
      strip.present[i] = rows[i].data();
    }
    strip.offsets_of_columns = offsets_of_columns;
    strip.multiply(product.extent.columns);
  }
}

// (a - zero) @ b is a @ b, less the product of one row that has the zero point throughout.
template <class Products>
void multiply_integers(const BlockProduct& product) {
  if (product.zero == 0) return multiply_strips<Products>(product);
  static constexpr std::array<int64_t, BlockProduct::kMostDepth> kOrigin{};
  const std::array zeros{product.zero, product.zero, product.zero, product.zero};
  std::array<int32_t, BlockProduct::kMostColumns> offsets;
  BlockProduct one_row = product;
  one_row.a = {{zeros.data(), graph::DType::UInt8}, kOrigin.data(), kOrigin.data()};
  one_row.c = reinterpret_cast<float*>(offsets.data());
  one_row.c_rows = kOrigin.data();
  one_row.extent.rows = 1;
  one_row.adds = false;
  multiply_strips<Products>(one_row);
  multiply_strips<Products>(product, offsets.data());
}

}  // namespace

void multiply_words(const BlockProduct& product) {
  if constexpr (kMayHaveDotProducts) {
    if (product.arithmetic == Arithmetic::Pairs) return multiply_strips<PairProducts>(product);
  }
  with_byte_products<WidenedProducts>(
      [&]<class Products>(Products /*kind*/) { multiply_integers<Products>(product); });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
