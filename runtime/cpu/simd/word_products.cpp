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

// (a - zero) @ b is a @ b, less the product of one row that has the zero point throughout.
template <class Products>
void multiply_bytes(const BlockProduct& product) {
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
  with_quad_products([&]<class Products>(Products /*kind*/) { multiply_bytes<Products>(product); });
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
