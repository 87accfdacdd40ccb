# The op table. Each section is a family, whose rule functions are in aten_ops/rules/<family>.h.
# A row is named after the functional form of an op, and also yields its in-place and out forms.
# The expressions are C++, and see the op's arguments by their names in the schema.
#
#   rule     builds the result from graph values. `call` is the aten_ops::Call.
#   promote  for pointwise ops, how the operands are cast first: an aten_ops::Promotion.
#   when     the calls that the rule covers. PyTorch computes the others, or raises its error.
#   shape    a helper from aten_ops/shapes.h, for an op that has no meta class in ATen. An op with
#            neither gets no kernel on the device, where PyTorch takes it apart or makes a view:
#            its rule is for FX graphs.
#   fixed    values of a scalar that become constants, besides its default.
#   lift     float arguments that become inputs of the graph, as scalars do.
#   unused   arguments that rightly appear in no expression.

pointwise:
  add.Tensor: &add {promote: Common, rule: self + alpha * other}
  add.Scalar: *add
  sub.Tensor: &sub {promote: Common, rule: self - alpha * other}
  sub.Scalar: *sub
  rsub.Scalar: &rsub {promote: Common, rule: other - alpha * self}
  rsub.Tensor:
    <<: *rsub
    when: not_bool(self) && not_bool(other) && alpha.isIntegral(false)
    shape: promoted(other, self)
  mul.Tensor: &mul {promote: Common, rule: self * other}
  mul.Scalar: *mul
  div.Tensor: &div {promote: Float, rule: self / other}
  div.Scalar: *div
  div.Tensor_mode: &div_mode
    promote: 'rounding_mode ? Common : Float'
    when: not_bool(self) || !rounding_mode
    rule: divide(call, self, other, rounding_mode)
  div.Scalar_mode: *div_mode
  floor_divide:
    promote: Common
    when: not_bool(self)
    shape: promoted(self, other)
    rule: floor_divide(call, self, other)
  remainder.Tensor: &remainder
    {promote: Common, when: not_bool(self), rule: "floored_remainder(call, self, other)"}
  remainder.Scalar: *remainder
  fmod.Tensor: &fmod
    {promote: Common, when: not_bool(self), rule: "truncated_remainder(call, self, other)"}
  fmod.Scalar: *fmod
  addcmul: {promote: Common, when: not_bool(self), rule: self + value * tensor1 * tensor2}
  addcdiv: {promote: Common, when: floating(self), rule: self + value * tensor1 / tensor2}
  lerp.Scalar: &lerp {promote: Self, when: floating(self), rule: "interpolate(self, end, weight)"}
  lerp.Tensor: *lerp
  pow.Tensor_Scalar:
    promote: Common
    when: floating(self) || (not_bool(self) && (exponent.equal(2) || exponent.equal(3)))
    fixed: {exponent: [1, 2, 3, 0.5, -0.5, -1, -2]}
    rule: power(self, exponent)
  pow.Tensor_Tensor:
    {promote: Common, when: floating(self) || floating(exponent), rule: "power(self, exponent)"}
  pow.Scalar:
    {promote: Common, when: self.isFloatingPoint() || floating(exponent), rule: "power(self, exponent)"}

  neg: {promote: Common, rule: -self}
  abs: {promote: Common, when: not_bool(self), shape: like(self), rule: abs(self)}
  sign: &sign
    {promote: Common, rule: "cast(self > 0, self.dtype()) - cast(self < 0, self.dtype())"}
  sgn: *sign
  reciprocal: {promote: Float, rule: 1 / self}
  sqrt: {promote: Float, rule: sqrt(self)}
  rsqrt: {promote: Float, rule: 1 / sqrt(self)}
  exp: {promote: Float, rule: exp(self)}
  log: {promote: Float, rule: log(self)}
  sin: {promote: Float, rule: "apply(Op::Sin, {self})"}
  cos: {promote: Float, rule: "apply(Op::Cos, {self})"}
  tanh: {promote: Float, rule: tanh(self)}
  erf: {promote: Float, when: not_double(self), rule: erf(self)}
  floor: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Floor, self)"}
  ceil: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Ceil, self)"}
  round: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Round, self)"}
  isnan: {shape: "like(self, at::kBool)", rule: self != self}

  relu: {promote: Exact, when: not_bool(self), shape: like(self), rule: "apply(Op::Relu, {self})"}
  sigmoid: {promote: Float, rule: sigmoid(self)}
  silu: {promote: Self, when: floating(self), rule: self / (1 + exp(-self))}
  gelu:
    promote: Self
    when: floating(self) && (approximate == "tanh" || (approximate == "none" && not_double(self)))
    rule: gelu(self, approximate)

  maximum: {promote: Exact, rule: "maximum(self, other)"}
  minimum: {promote: Exact, rule: "minimum(self, other)"}
  clamp:
    promote: Exact
    when: not_bool(self) && fits(min, self) && fits(max, self)
    rule: clamp(self, min, max)
  clamp_min: {promote: Exact, when: "not_bool(self) && fits(min, self)", rule: "maximum(self, min)"}
  clamp_max: {promote: Exact, when: "not_bool(self) && fits(max, self)", rule: "minimum(self, max)"}
  where.self:
    promote: Exact
    shape: where_result(condition, self, other)
    rule: where(condition, self, other)
  masked_fill.Scalar:
    when: '!not_bool(mask) && broadcasts_to(mask, self.sizes()) && fits(value, self)'
    shape: contiguous_like(self)
    rule: where(mask, cast(value, self.dtype()), self)

  eq.Tensor: &eq {promote: Exact, rule: self == other}
  eq.Scalar: *eq
  ne.Tensor: &ne {promote: Exact, rule: self != other}
  ne.Scalar: *ne
  lt.Tensor: &lt {promote: Exact, rule: self < other}
  lt.Scalar: *lt
  le.Tensor: &le {promote: Exact, rule: self <= other}
  le.Scalar: *le
  gt.Tensor: &gt {promote: Exact, rule: self > other}
  gt.Scalar: *gt
  ge.Tensor: &ge {promote: Exact, rule: self >= other}
  ge.Scalar: *ge

  bitwise_not: {promote: Exact, when: '!floating(self)', rule: ~self}
  bitwise_and.Tensor:
    {promote: Exact, when: '!floating(self) && !floating(other)', rule: self & other}
  bitwise_or.Tensor:
    {promote: Exact, when: '!floating(self) && !floating(other)', rule: self | other}
  bitwise_xor.Tensor:
    {promote: Exact, when: '!floating(self) && !floating(other)', rule: self ^ other}
  logical_not: {shape: "like(self, at::kBool)", rule: ~truth(self)}
  logical_and: {shape: &logical "elementwise({self, other}, at::kBool)", rule: truth(self) & truth(other)}
  logical_or: {shape: *logical, rule: truth(self) | truth(other)}
  logical_xor: {shape: *logical, rule: truth(self) ^ truth(other)}

reduction:
  sum.dim_IntList: {rule: "total(call, self, dim)"}
  sum: {rule: "total(call, self, {})"}
  mean.dim: {rule: "average(call, self, dim)"}
  mean: {rule: "average(call, self, {})"}
  amax: {rule: "reduce_to_result(call, Op::ReduceMax, self, dim)"}
  amin: {rule: "reduce_to_result(call, Op::ReduceMin, self, dim)"}
  max:
    when: self.numel() > 0
    shape: reduced(self, {}, false)
    rule: reduce_to_result(call, Op::ReduceMax, self, {})
  min:
    when: self.numel() > 0
    shape: reduced(self, {}, false)
    rule: reduce_to_result(call, Op::ReduceMin, self, {})
  argmax: {when: not_bool(self), rule: "position_of(call, Op::ArgMax, self, dim)"}
  argmin: {when: not_bool(self), rule: "position_of(call, Op::ArgMin, self, dim)"}
  max.dim:
    rule: Values{reduce_to_result(call, Op::ReduceMax, self, Ints{dim}),
                 position_of(call, Op::ArgMax, self, dim)}
  min.dim:
    rule: Values{reduce_to_result(call, Op::ReduceMin, self, Ints{dim}),
                 position_of(call, Op::ArgMin, self, dim)}
  any: {rule: "any_true(call, self, {})"}
  any.dim: {rule: "any_true(call, self, Ints{dim})"}
  any.dims: {rule: "any_true(call, self, dim)"}
  all: {rule: "all_true(call, self, {})"}
  all.dim: {rule: "all_true(call, self, Ints{dim})"}
  all.dims: {rule: "all_true(call, self, dim)"}
  cumsum: {when: dtype != at::kBool, rule: "running_sum(call, self, dim)"}
  _softmax: {when: floating(self) && !half_to_float, rule: "softmax(Op::Softmax, self, dim)"}
  _log_softmax: {when: floating(self) && !half_to_float, rule: "softmax(Op::LogSoftmax, self, dim)"}
  isin.Tensor_Tensor:
    promote: Exact
    when: test_elements.numel() <= 64  # every pair is compared
    unused: [assume_unique]
    rule: is_among(elements, test_elements, invert)

creation:
  # These leave the casting and broadcasting of their one value to Call::conform.
  copy: {unused: [self], rule: src}
  _to_copy: &same {rule: self}
  clone: *same
  lift_fresh_copy: *same
  fill.Scalar: {when: "fits(value, self)", shape: like(self), rule: value}
  fill.Tensor: {when: value.dim() == 0, shape: like(self), rule: value}
  zero: {shape: like(self), rule: "literal(call, 0)"}
  zeros: {rule: "literal(call, 0)"}
  empty.memory_format: {rule: "literal(call, 0)"}
  ones: {rule: "literal(call, 1)"}
  full: {rule: fill_value}
  scalar_tensor: {rule: s}
  zeros_like: &zeros_like {unused: [self], rule: "literal(call, 0)"}
  empty_like: *zeros_like
  new_zeros: *zeros_like
  ones_like: &ones_like {unused: [self], rule: "literal(call, 1)"}
  new_ones: *ones_like
  full_like: &full_like {unused: [self], rule: fill_value}
  new_full: *full_like

  arange.start_out: {shape: "arange_result(start, end, step, out)", rule: "arange(call, start, step)"}
  arange.start_step: {unused: [end], rule: "arange(call, start, step)"}
  arange.start: {unused: [end], rule: "arange(call, start, literal(call, 1))"}
  arange: {unused: [end], rule: "iota(call.builder(), call.result().shape[0])"}
  cat: {rule: "concatenate(call, tensors, dim)"}
  tril: {rule: "lower_triangle(self, diagonal)"}
  triu: {rule: "upper_triangle(self, diagonal)"}

view:
  alias: *same
  detach: *same
  expand: {unused: [implicit], rule: self}
  view: &reshape {rule: "reshape(self, call.result().shape)"}
  _unsafe_view: *reshape
  squeeze: *reshape
  squeeze.dim: &reshape_at {<<: *reshape, unused: [dim]}
  squeeze.dims: *reshape_at
  unsqueeze: *reshape_at
  t: {rule: "swap_dims(self, 0, -1)"}
  transpose.int: {rule: "swap_dims(self, dim0, dim1)"}
  permute: {rule: "permute(self, dims)"}
  slice.Tensor: {unused: [end], rule: "slice_of(call, self, dim, start, step)"}
  select.int: {rule: "select(call, self, dim, index)"}
  split.Tensor: {unused: [split_size], rule: "split(call, self, dim)"}
  split_with_sizes: {unused: [split_sizes], rule: "split(call, self, dim)"}
  unbind.int: {rule: "split(call, self, dim)"}

indexing:
  embedding:
    shape: embedding_result(weight, indices)
    unused: [padding_idx, scale_grad_by_freq, sparse]  # they only affect the gradient
    rule: select_indices(call, weight, 0, indices)
  index_select:
    shape: index_select_result(self, dim, index)
    rule: select_indices(call, self, dim, index)
  gather: {when: self.numel() > 0, unused: [sparse_grad], rule: "gather_along(call, self, dim, index)"}
  index.Tensor: {when: "integer_indices(self, indices)", rule: "advanced_index(call, self, indices)"}

linear:
  mm: &matmul {when: "floating(self, mat2)", rule: "matmul(self, mat2)"}
  bmm: *matmul
  addmm:
    when: floating(self, mat1, mat2) && mat1.dim() == 2 && mat2.dim() == 2 &&
          broadcasts_to(self, {mat1.size(0), mat2.size(1)})
    fixed: {beta: [0]}
    rule: add_product(call, self, mat1, mat2, beta, alpha)
  baddbmm:
    when: floating(self, batch1, batch2)
    fixed: {beta: [0]}
    rule: add_product(call, self, batch1, batch2, beta, alpha)

attention:
  _scaled_dot_product_fused_attention_overrideable:
    when: plain_attention(query, key, value, attn_bias, dropout_p) && !return_debug_mask
    shape: attention_results(query, value)
    rule: attention_without_state(call, {query, key, value, attn_bias, is_causal, scale})
  _scaled_dot_product_flash_attention_for_cpu:
    when: plain_attention(query, key, value, attn_mask, dropout_p)
    rule: Values{attention({query, key, value, attn_mask, is_causal, scale}),
                 logsumexp_of_scores({query, key, value, attn_mask, is_causal, scale})}

normalization:
  native_layer_norm:
    shape: layer_norm_results(input, normalized_shape, weight, bias)
    rule: layer_norm(input, normalized_shape, weight, bias, eps)
  native_batch_norm:
    when: '!training'
    shape: batch_norm_results(input, {weight, bias, running_mean, running_var}, training)
    unused: [momentum]
    rule: &batch_norm batch_norm_inference(call, input, weight, bias, running_mean, running_var, eps)
  _native_batch_norm_legit_no_training: {unused: [momentum], rule: *batch_norm}

convolution:
  convolution: &convolution
    when: '!transposed && not_double(input)'
    shape: convolution_result(input, weight, bias, stride, padding, dilation, groups)
    unused: [output_padding]  # only a transposed convolution has any
    rule: convolve(call, input, weight, bias, stride, padding, dilation, groups)
  max_pool2d_with_indices:
    when: floating(self) && self.numel() > 0
    rule: max_pool(call, self, kernel_size, stride, padding, dilation, ceil_mode)
