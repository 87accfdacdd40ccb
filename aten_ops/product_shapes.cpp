#include "aten_ops/product_shapes.h"

#include <bit>

#include "aten_ops/cpu_packing.h"
#include "runtime/graph/code_format.h"

namespace torch_ort::aten_ops {
namespace {

bool is_matrix(const at::Tensor& x, at::ScalarType dtype) {
  return x.dim() == 2 && x.scalar_type() == dtype;
}

bool is_power_of_two(int64_t number, int64_t least, int64_t most) {
  return number >= least && number <= most && std::has_single_bit(static_cast<uint64_t>(number));
}

}  // namespace

bool is_plain_linear(const at::Tensor& input, const at::Tensor& weight,
                     const OptionalTensor& bias) {
  const bool bias_fits = !bias || !bias->defined() ||
                         (same_dtype(input, *bias) && bias->dim() == 1 && weight.dim() == 2 &&
                          bias->size(0) == weight.size(0));
  return floating(input, weight) && input.element_size() > 1 && input.dim() >= 2 &&
         weight.dim() == 2 && input.size(-1) == weight.size(1) && input.numel() != 0 &&
         weight.numel() != 0 && bias_fits;
}

Results linear_result(const at::Tensor& input, const at::Tensor& weight) {
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  return sized(sizes, input.scalar_type());
}

Results dequantized(const at::Tensor& codes, const at::Tensor& scales, const OptionalTensor& zeros,
                    std::string_view format, int64_t block) {
  const auto is_real = [](const at::Tensor& x) { return floating(x) && x.element_size() > 1; };
  const graph::CodeFormat* coding = graph::find_format(format);
  if (coding == nullptr || !(is_matrix(codes, at::kChar) || is_matrix(codes, at::kByte))) return {};
  const int64_t columns = codes.size(1) * 8 / coding->bits;
  const bool fits =
      block >= 0 && (block == 0 || columns % block == 0) && is_real(scales) &&
      scales.sizes() == at::IntArrayRef{codes.size(0), block == 0 ? 1 : columns / block} &&
      (!is_given(zeros) || (zeros->sizes() == scales.sizes() &&
                            (is_real(*zeros) || zeros->scalar_type() == at::kChar)));
  return fits ? sized({codes.size(0), columns}, at::kFloat) : Results{};
}

Results quantized_product(const at::Tensor& input, const Results& weight, int64_t block,
                          const OptionalTensor& bias) {
  if (weight.empty() || input.dim() == 0 || !floating(input) || !not_double(input)) return {};
  at::DimVector sizes(input.sizes());
  const int64_t padding = weight[0].sizes[1] - std::exchange(sizes.back(), weight[0].sizes[0]);
  const bool fits =
      padding >= 0 && padding < std::max<int64_t>(block, 1) &&
      (!is_given(bias) || (floating(*bias) && bias->sizes() == at::IntArrayRef{sizes.back()}));
  return fits ? sized(sizes, input.scalar_type()) : Results{};
}

Results looked_up(const at::Tensor& codes, const at::Tensor& levels, const at::Tensor& scales,
                  int64_t block, const OptionalTensor& offset) {
  const bool fits = codes.scalar_type() == at::kByte && levels.sizes() == at::IntArrayRef{256} &&
                    levels.scalar_type() == at::kFloat && same_dtype(levels, scales) && block > 0 &&
                    scales.numel() == (codes.numel() + block - 1) / block &&
                    (!is_given(offset) || (same_dtype(levels, *offset) && offset->numel() == 1));
  return fits ? sized(codes.sizes(), at::kFloat) : Results{};
}

Results int8_product(const at::Tensor& a, const at::Tensor& b) {
  if (!is_matrix(a, at::kChar) || !is_matrix(b, at::kChar) || a.size(1) != b.size(0)) return {};
  return sized({a.size(0), b.size(1)}, at::kInt);
}

Results product_with_int8(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& scales) {
  const bool fits = floating(x) && not_double(x) && x.dim() == 2 && is_matrix(weight, at::kChar) &&
                    x.size(1) == weight.size(1) && floating(scales) && not_double(scales) &&
                    scales.sizes() == at::IntArrayRef{weight.size(0)};
  return fits ? sized({x.size(0), weight.size(0)}, x.scalar_type()) : Results{};
}

Results packed_int4(const at::Tensor& pairs, int64_t inner_tiles) {
  if (!is_matrix(pairs, at::kByte) || !is_power_of_two(inner_tiles, 2, 8)) return {};
  const int64_t tile_bytes = 8 * inner_tiles;
  if (pairs.size(0) % 8 != 0 || pairs.size(1) % tile_bytes != 0) return {};
  return sized({pairs.size(0) / 8, pairs.size(1) / tile_bytes, 32, inner_tiles / 2}, at::kInt);
}

Results product_with_cpu_int4(const at::Tensor& x, const at::Tensor& packed, int64_t group,
                              const at::Tensor& scales) {
  if (!floating(x, scales) || !not_double(x) || x.dim() != 2 || !is_matrix(packed, at::kByte) ||
      packed.numel() == 0 || !is_power_of_two(group, 32, 256) || cpu_int4_block() == 0) {
    return {};
  }
  const int64_t rows = packed.size(0);
  const int64_t columns = 2 * packed.size(1);
  const bool fits = x.size(1) == columns && columns % group == 0 && rows % cpu_int4_block() == 0 &&
                    scales.sizes() == at::IntArrayRef{columns / group, rows, 2};
  return fits ? sized({x.size(0), rows}, x.scalar_type()) : Results{};
}

Results product_with_int4(const at::Tensor& x, const at::Tensor& packed, int64_t group,
                          const at::Tensor& scales) {
  if (!is_matrix(x, at::kBFloat16) || packed.dim() != 4 || packed.scalar_type() != at::kInt ||
      packed.size(2) != 32 || !is_power_of_two(packed.size(3), 1, 4) ||
      !is_power_of_two(group, 32, 256)) {
    return {};
  }
  const int64_t rows = 8 * packed.size(0);
  const int64_t columns = 32 * packed.size(1) * packed.size(3);
  const bool fits = columns != 0 && x.size(1) == columns && columns % group == 0 &&
                    same_dtype(x, scales) &&
                    scales.sizes() == at::IntArrayRef{columns / group, rows, 2};
  return fits ? sized({x.size(0), rows}, at::kBFloat16) : Results{};
}

Results scaled_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& a_scale,
                       const at::Tensor& b_scale, const OptionalTensor& bias,
                       std::optional<at::ScalarType> dtype) {
  const auto is_operand = [](const at::Tensor& x) {
    return x.dim() == 2 && at::isFloat8Type(x.scalar_type());
  };
  if (!is_operand(a) || !is_operand(b) || a.size(1) != b.size(0) || a.size(1) == 0 ||
      a_scale.scalar_type() != at::kFloat || b_scale.scalar_type() != at::kFloat ||
      (dtype != at::kFloat && dtype != at::kHalf && dtype != at::kBFloat16)) {
    return {};
  }
  const bool are_numbers = a_scale.numel() == 1 && b_scale.numel() == 1;
  const bool are_vectors = a_scale.sizes() == at::IntArrayRef{a.size(0), 1} &&
                           b_scale.sizes() == at::IntArrayRef{1, b.size(1)};
  const bool bias_fits =
      !bias || !bias->defined() || (floating(*bias) && bias->sizes() == at::IntArrayRef{b.size(1)});
  if (!(are_numbers || are_vectors) || !bias_fits) return {};
  return sized({a.size(0), b.size(1)}, dtype.value_or(at::kFloat));
}

Results grouped_product(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& offsets) {
  const auto is_operand = [](const at::Tensor& x) { return x.dim() == 2 || x.dim() == 3; };
  if (!floating(a, b) || !not_double(a) || !is_operand(a) || !is_operand(b) ||
      a.size(-1) != b.size(-2) || is_given(offsets) == (a.dim() == 3 && b.dim() == 3)) {
    return {};
  }
  const at::Tensor ends = offsets.value_or(at::Tensor());
  if (ends.defined() && (ends.dim() != 1 || ends.numel() == 0 || ends.scalar_type() != at::kInt)) {
    return {};
  }
  const int64_t groups = (ends.defined() ? ends : a).size(0);
  if ((a.dim() == 3 && a.size(0) != groups) || (b.dim() == 3 && b.size(0) != groups)) return {};
  at::DimVector sizes{a.size(-2), b.size(-1)};
  if (a.dim() == b.dim()) sizes.insert(sizes.begin(), groups);
  return sized(sizes, a.scalar_type());
}

Results grouped_gradients(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& ends,
                          const at::Tensor& grad) {
  const Results product = grouped_product(x, weight, ends);
  if (product.empty() || x.dim() != 2 || weight.dim() != 3 || !matches(grad, product[0])) return {};
  return each_contiguous({x, weight});
}

}  // namespace torch_ort::aten_ops
