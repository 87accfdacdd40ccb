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
#   random   true if the rule draws from Call::uniform.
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
  log1p: {promote: Float, rule: log1p(self)}
  expm1: {promote: Float, rule: expm1(self)}
  sin: {promote: Float, rule: "apply(Op::Sin, {self})"}
  cos: {promote: Float, rule: "apply(Op::Cos, {self})"}
  tanh: {promote: Float, rule: tanh(self)}
  erf: {promote: Float, when: not_double(self), rule: erf(self)}
  floor: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Floor, self)"}
  ceil: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Ceil, self)"}
  round: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Round, self)"}
  trunc: {promote: Common, when: floating(self), rule: truncate(self)}
  frac: {promote: Common, when: floating(self), rule: self - truncate(self)}
  isposinf: {when: floating(self), rule: self == kInfinity}
  isneginf: {when: floating(self), rule: self == -kInfinity}
  isnan: {shape: "like(self, at::kBool)", rule: self != self}

  maximum: {promote: Exact, rule: "maximum(self, other)"}
  minimum: {promote: Exact, rule: "minimum(self, other)"}
  fmax: {promote: Exact, rule: "where((other != other) | (other < self), self, other)"}
  fmin: {promote: Exact, rule: "where((other != other) | (self < other), self, other)"}
  clamp:
    promote: Exact
    when: not_bool(self) && fits(min, self) && fits(max, self)
    rule: clamp(self, min, max)
  clamp_min: {promote: Exact, when: "not_bool(self) && fits(min, self)", rule: "maximum(self, min)"}
  clamp_max: {promote: Exact, when: "not_bool(self) && fits(max, self)", rule: "minimum(self, max)"}
  clamp.Tensor: {promote: Exact, when: not_bool(self), rule: "clamp(self, min, max)"}
  clamp_min.Tensor: {promote: Exact, rule: "maximum(self, min)"}
  clamp_max.Tensor: {promote: Exact, rule: "minimum(self, max)"}
  where.self:
    promote: Exact
    shape: where_result(condition, self, other)
    rule: where(condition, self, other)
  masked_fill.Scalar:
    when: '!not_bool(mask) && broadcasts_to(mask, self.sizes()) && fits(value, self)'
    shape: contiguous_like(self)
    rule: where(mask, cast(value, self.dtype()), self)
  masked_fill.Tensor:
    when: '!not_bool(mask) && broadcasts_to(mask, self.sizes()) && value.dim() == 0 &&
           value.scalar_type() == self.scalar_type()'
    shape: contiguous_like(self)
    rule: where(mask, value, self)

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

special:
  tan: {promote: Float, rule: "apply(Op::Sin, {self}) / apply(Op::Cos, {self})"}
  sinh: {promote: Float, rule: sinh(self)}
  cosh: {promote: Float, rule: half_exp(self) + half_exp(-self)}
  asinh: {promote: Float, rule: asinh(self)}
  acosh: {promote: Float, rule: acosh(self)}
  atanh: {promote: Float, rule: 0.5 * (log1p(self) - log1p(-self))}
  exp2: {promote: Float, rule: "apply(Op::Pow, {2, self})"}
  log2: {promote: Float, when: not_double(self), rule: "log_in_base(self, std::numbers::ln2)"}
  log10: {promote: Float, when: not_double(self), rule: "log_in_base(self, std::numbers::ln10)"}
  hypot: {promote: Common, when: "floating(self, other)", rule: "hypot(self, other)"}
  logaddexp: {promote: Common, when: "floating(self, other)", rule: "log_add_exp(self, other)"}
  xlogy.Tensor: {promote: Float, rule: "where((self == 0) & (other == other), 0, self * log(other))"}

activation:
  relu: {promote: Exact, when: not_bool(self), shape: like(self), rule: "apply(Op::Relu, {self})"}
  threshold: {promote: Self, when: floating(self), rule: "where(self <= threshold, value, self)"}
  threshold_backward:
    {promote: Self, when: floating(grad_output), rule: "where(self <= threshold, 0, grad_output)"}
  leaky_relu: {promote: Self, when: floating(self), rule: "where(self > 0, self, self * negative_slope)"}
  leaky_relu_backward:
    promote: Self
    when: floating(grad_output, self)
    unused: [self_is_result]  # the sign is the same
    rule: where(self > 0, grad_output, grad_output * negative_slope)
  hardtanh:
    promote: Exact
    when: floating(self) && fits(min_val, self) && fits(max_val, self)
    shape: like(self)
    rule: clamp(self, min_val, max_val)
  hardtanh_backward:
    promote: Self
    when: floating(grad_output, self)
    shape: promoted(grad_output, self)
    rule: where((self <= min_val) | (self >= max_val), 0, grad_output)
  elu:
    promote: Self
    when: floating(self)
    rule: where(self <= 0, expm1(self * input_scale) * (alpha * scale), self * scale)
  elu_backward:
    promote: Self
    when: floating(grad_output, self_or_result)
    rule: elu_backward(grad_output, alpha, scale, input_scale, is_result, self_or_result)
  hardsigmoid: {promote: Self, when: floating(self), rule: hard_sigmoid(self)}
  hardsigmoid_backward:
    promote: Self
    when: floating(grad_output, self)
    rule: where((self > -3) & (self < 3), grad_output / 6, 0)
  hardswish: {promote: Self, when: floating(self), shape: like(self), rule: self * hard_sigmoid(self)}
  hardswish_backward:
    promote: Self
    when: floating(grad_output, self)
    shape: promoted(grad_output, self)
    rule: where(self <= -3, 0, where(self < 3, grad_output * (self / 3 + 0.5), grad_output))
  hardshrink: {promote: Self, when: floating(self), rule: "where(abs(self) <= lambd, 0, self)"}
  hardshrink_backward:
    {promote: Self, when: "floating(grad_out, self)", rule: "where(abs(self) <= lambd, 0, grad_out)"}
  mish: {promote: Self, when: floating(self), rule: self * tanh(log1p(exp(self)))}
  sigmoid: {promote: Float, rule: sigmoid(self)}
  sigmoid_backward:
    {promote: Self, when: "floating(grad_output, output)", rule: grad_output * (1 - output) * output}
  tanh_backward:
    {promote: Self, when: "floating(grad_output, output)", rule: grad_output * (1 - output * output)}
  silu: {promote: Self, when: floating(self), rule: self / (1 + exp(-self))}
  silu_backward:
    {promote: Self, when: "floating(grad_output, self)", rule: grad_output * silu_slope(self)}
  gelu:
    promote: Self
    when: floating(self) && (approximate == "tanh" || (approximate == "none" && not_double(self)))
    rule: gelu(self, approximate)
  gelu_backward:
    promote: Self
    when: floating(grad_output, self) &&
          (approximate == "tanh" || (approximate == "none" && not_double(self)))
    rule: grad_output * gelu_slope(self, approximate)
  softplus: {promote: Self, when: floating(self), rule: "softplus(self, beta, threshold)"}
  softplus_backward:
    promote: Self
    when: floating(grad_output, self)
    rule: where(self * beta > threshold, grad_output, grad_output * sigmoid(self * beta))
  log_sigmoid_forward:
    promote: Self
    when: floating(self)
    shape: Results{contiguous_like(self)[0], contiguous_like(self)[0]}
    rule: Values{log_sigmoid(self), exp(-abs(self))}
  log_sigmoid_backward:
    promote: Self
    when: floating(grad_output, self)
    shape: promoted(grad_output, self)
    unused: [buffer]
    rule: grad_output * sigmoid(-self)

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
  prod.dim_int:
    when: floating(self) && (!dtype || c10::isFloatingType(*dtype))
    rule: reduce_to_result(call, Op::ReduceProd, summand(call, self), Ints{dim})
  var.correction:
    shape: &spread spread_results(self, dim, correction, keepdim, 1)
    rule: variance(call, self, dim, correction)
  std.correction: {shape: *spread, rule: "sqrt(variance(call, self, dim, correction))"}
  var_mean.correction:
    shape: &spread_and_mean spread_results(self, dim, correction, keepdim, 2)
    rule: Values{variance(call, self, dim, correction), average(call, self, dim)}
  std_mean.correction:
    shape: *spread_and_mean
    rule: Values{sqrt(variance(call, self, dim, correction)), average(call, self, dim)}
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
  _safe_softmax:
    when: floating(self) && self.dim() > 0 && !dtype
    shape: contiguous_like(self)
    rule: masked_softmax(widen(self), wrap_axis(dim, self.rank()))
  _softmax_backward_data:
    when: &same_as_output floating(grad_output, output) && grad_output.sizes() == output.sizes() &&
          output.scalar_type() == input_dtype
    rule: softmax_backward(grad_output, output, dim)
  _log_softmax_backward_data:
    {when: *same_as_output, rule: "log_softmax_backward(grad_output, output, dim)"}
  linalg_vector_norm:
    when: ord.equal(1) || ord.equal(2) || ord.equal(kInfinity)
    fixed: {ord: [1, kInfinity]}
    rule: vector_norm(call, self, ord, dim)
  norm.ScalarOpt_dim: &norm
    when: p && (p->equal(1) || p->equal(2))
    fixed: {p: [1, 2]}
    rule: vector_norm(call, self, p.value(), dim)
  norm.ScalarOpt_dim_dtype: *norm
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
  roll:
    when: self.numel() > 0 && !shifts.empty() && shifts.size() == std::max<size_t>(dims.size(), 1)
    shape: rolled(self, dims)
    rule: roll(self, shifts, dims)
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
  slice_scatter: {unused: [end], rule: "slice_scatter(self, src, dim, start, step)"}
  select_scatter: {rule: "select_scatter(self, src, dim, index)"}
  constant_pad_nd: {rule: "pad_with(call, self, pad, value)"}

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
  embedding_dense_backward:
    when: '!scale_grad_by_freq'
    shape: embedding_gradient(grad_output, indices, num_weights)
    rule: embedding_backward(call, grad_output, indices, padding_idx)
  index_add:
    when: floating(self, source) && self.dim() > 0 && source.dim() > 0 && self.numel() > 0
    rule: index_add(call, self, dim, index, source, alpha)
  scatter_add:
    when: floating(self, src) && self.dim() > 0 && index.dim() == self.dim() &&
          src.dim() == self.dim() && self.numel() > 0
    rule: add_along(call, self, dim, index, src)
  index_put: &index_put
    when: accumulate && can_accumulate(self, indices, values)
    rule: accumulate_at(call, self, indices, values)
  _index_put_impl: {<<: *index_put, shape: like(self), unused: [unsafe]}

random:
  uniform:
    random: true
    when: floating(self) && from <= to && fits(at::Scalar(from), self) &&
          fits(at::Scalar(to), self) && fits(at::Scalar(to - from), self)
    shape: like(self)
    lift: [from, to]
    rule: uniform_between(call, from, to)
  rand: {random: true, rule: uniform_below_one(call)}
  rand_like: {random: true, unused: [self], rule: uniform_below_one(call)}
  normal_functional:
    random: true
    when: floating(self) && std >= 0
    shape: like(self)
    lift: [mean, std]
    rule: normal(call, mean, std)
  randn: {random: true, rule: standard_normal(call)}
  randn_like: {random: true, unused: [self], rule: standard_normal(call)}
  bernoulli.p:
    {random: true, when: p >= 0 && p <= 1, shape: like(self), lift: [p], rule: "bernoulli(call, p)"}
  native_dropout:
    random: true
    when: floating(input) && train.value_or(true) && p >= 0 && p <= 1
    shape: Results{like(input)[0], like(input, at::kBool)[0]}
    lift: [p]
    rule: dropout(call, input, p)
  native_dropout_backward:
    when: floating(grad_output)
    shape: elementwise({grad_output, mask}, grad_output.scalar_type())
    lift: [scale]
    rule: apply_mask(grad_output, mask, scale)

loss:
  nll_loss_forward: &nll_loss
    when: fits_classes(self, target, weight)
    rule: nll_loss(call, self, {call, self, target, weight, ignore_index}, reduction)
  nll_loss2d_forward: {<<: *nll_loss, shape: "spatial_nll_results(self, target, reduction)"}
  nll_loss_backward: &nll_loss_backward
    when: 'fits_classes(self, target, weight) && floating(grad_output, self, total_weight) &&
           grad_output.numel() == (reduction == 0 ? target.numel() : 1) && total_weight.numel() == 1'
    rule: nll_loss_backward(grad_output, self, {call, self, target, weight, ignore_index}, reduction,
                            total_weight)
  nll_loss2d_backward: {<<: *nll_loss_backward, shape: contiguous_like(self)}
  mse_loss:
    promote: Self
    when: floating(self, target)
    shape: loss_result(self, target, reduction)
    rule: reduce_loss((self - target) * (self - target), reduction)
  mse_loss_backward: &loss_backward
    promote: Self
    when: floating(grad_output, self, target) && self.sizes() == target.sizes() &&
          broadcasts_to(grad_output, self.sizes())
    shape: contiguous_like(self)
    rule: loss_gradient(grad_output, 2 * (self - target), reduction)
  smooth_l1_loss:
    promote: Self
    when: floating(self, target) && beta > 0
    shape: loss_result(self, target, reduction)
    rule: reduce_loss(smooth_l1(self - target, beta), reduction)
  smooth_l1_loss_backward:
    <<: *loss_backward
    rule: loss_gradient(grad_output, smooth_l1_slope(self - target, beta), reduction)
  binary_cross_entropy:
    promote: Self
    when: &probabilities floating(self, target) && self.sizes() == target.sizes() &&
          (!weight || !weight->defined() || broadcasts_to(*weight, self.sizes()))
    shape: loss_result(self, target, reduction)
    rule: reduce_loss(weighted(binary_cross_entropy(call, self, target), weight), reduction)
  binary_cross_entropy_backward:
    promote: Self
    when: *probabilities
    shape: 'broadcasts_to(grad_output, self.sizes()) ? like(self) : Results{}'
    rule: loss_gradient(grad_output,
                        weighted((self - target) / maximum((1 - self) * self, 1e-12F), weight), reduction)

linear:
  mm: &matmul {when: "floating(self, mat2)", rule: "matmul(self, mat2)"}
  bmm: *matmul
  dot:
    when: floating(self, tensor) && self.dim() == 1 && self.sizes() == tensor.sizes()
    shape: reduced(self, {}, false)
    rule: reshape(sum(widen(self) * widen(tensor), {0}), {})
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
  # Despite its name, PyTorch sends the fused attention of every device but CUDA and XPU here.
  _scaled_dot_product_flash_attention_for_cpu:
    when: &plain_attention plain_attention(query, key, value, attn_mask, dropout_p)
    shape: attention_results(query, value)
    rule: attention_with_logsumexp({query, key, value, attn_mask, is_causal, scale})
  _scaled_dot_product_flash_attention_for_cpu_backward:
    when: *plain_attention
    shape: attention_gradients(grad_out, query, key, value)
    unused: [out, logsumexp]
    rule: attention_backward(grad_out, {query, key, value, attn_mask, is_causal, scale})

normalization:
  native_layer_norm:
    shape: layer_norm_results(input, normalized_shape, weight, bias)
    rule: layer_norm(input, normalized_shape, weight, bias, eps)
  native_layer_norm_backward:
    shape: masked(layer_norm_gradients(grad_out, input, normalized_shape, mean, rstd, weight, bias),
                  output_mask)
    rule: layer_norm_backward(grad_out, input, normalized_shape, mean, rstd, weight)
  native_batch_norm:
    shape: batch_norm_results(input, {weight, bias, running_mean, running_var}, training)
    lift: [momentum]
    rule: &batch_norm
      batch_norm(call, input, weight, bias, running_mean, running_var, training, momentum, eps)
  _native_batch_norm_legit_functional: {lift: [momentum], rule: *batch_norm}
  _native_batch_norm_legit.no_stats:
    when: training
    lift: [momentum]
    rule: batch_norm(call, input, weight, bias, {}, {}, training, momentum, eps)
  _native_batch_norm_legit_no_training:
    unused: [momentum]
    rule: batch_norm_inference(call, input, weight, bias, running_mean, running_var, eps)
  native_batch_norm_backward:
    shape: 'masked(batch_norm_gradients(grad_out, input, weight, train ? save_mean : running_mean,
                                        train ? save_invstd : running_var), output_mask)'
    rule: batch_norm_backward(grad_out, input, weight,
                              {running_mean, running_var, save_mean, save_invstd}, train, eps)
  native_group_norm:
    shape: group_norm_results(input, {weight, bias}, {N, C, HxW}, group)
    rule: group_norm(input, weight, bias, HxW, group, eps)
  native_group_norm_backward:
    shape: masked(group_norm_gradients(grad_out, input, mean, rstd, weight, {N, C, HxW}, group),
                  output_mask)
    rule: group_norm_backward(grad_out, input, mean, rstd, weight, HxW, group)

convolution:
  convolution: &convolution
    when: not_double(input)
    shape: convolution_result(input, weight, bias,
                              {stride, padding, dilation, transposed, output_padding, groups})
    rule: convolve(call, input, weight, bias, transposed,
                   convolution_attributes(input, stride, padding, dilation, groups))
  # TorchScript traces, and PyTorch's formula for a second gradient, come this way.
  convolution_overrideable: *convolution
  convolution_backward:
    when: not_double(input)
    shape: masked(convolution_gradients(grad_output, input, weight,
                                        {stride, padding, dilation, transposed, output_padding, groups}),
                  output_mask)
    unused: [bias_sizes]
    rule: convolution_backward(grad_output, input, weight, transposed,
                               convolution_attributes(input, stride, padding, dilation, groups))

pooling:
  max_pool2d_with_indices:
    when: floating(self) && self.numel() > 0
    rule: max_pool(call, self, kernel_size, stride, padding, dilation, ceil_mode)
  max_pool2d_with_indices_backward:
    when: floating(grad_output, self) && self.numel() > 0
    unused: [kernel_size, stride, padding, dilation, ceil_mode]  # the indices say it all
    rule: max_pool_backward(grad_output, self, indices)
  avg_pool2d:
    when: floating(self) && self.numel() > 0
    unused: [ceil_mode]  # it shows in the result's sizes
    rule: average_pool(self, sliding_windows(self, call.result().shape, kernel_size, stride, padding,
                                             count_include_pad), divisor_override)
  avg_pool2d_backward:
    when: floating(grad_output, self) && self.numel() > 0
    unused: [ceil_mode]
    rule: average_pool_backward(grad_output, sliding_windows(self, grad_output.shape(), kernel_size,
                                stride, padding, count_include_pad), divisor_override)
  _adaptive_avg_pool2d:
    shape: adaptive_pool_result(self, output_size)
    rule: average_pool(self, adaptive_windows(self, call.result().shape), {})
  _adaptive_avg_pool2d_backward:
    shape: adaptive_pool_gradient(grad_output, self)
    rule: average_pool_backward(grad_output, adaptive_windows(self, grad_output.shape()), {})

resampling:
  flip: {shape: "flipped(self, dims)", rule: "flip(self, dims)"}
  reflection_pad1d: &reflection_pad
    when: floating(self)
    rule: resample(call, self, std::ssize(padding) / 2, reflecting(padding))
  reflection_pad3d: *reflection_pad
  reflection_pad1d_backward: &reflection_pad_backward
    when: floating(grad_output, self)
    rule: resample_backward(call, grad_output, std::ssize(padding) / 2, reflecting(padding))
  reflection_pad3d_backward: *reflection_pad_backward
  replication_pad1d: &replication_pad
    when: floating(self) && self.numel() > 0
    rule: resample(call, self, std::ssize(padding) / 2, replicating(padding))
  replication_pad2d: *replication_pad
  replication_pad3d: *replication_pad
  upsample_nearest1d:
    {when: floating(self), unused: [output_size], rule: "resample(call, self, 1, nearest({scales}))"}
  upsample_nearest2d:
    when: floating(self)
    unused: [output_size]
    rule: resample(call, self, 2, nearest({scales_w, scales_h}))
  upsample_nearest1d_backward:
    when: floating(grad_output)
    unused: [output_size, input_size]
    rule: resample_backward(call, grad_output, 1, nearest({scales}))
  upsample_nearest2d_backward:
    when: floating(grad_output)
    unused: [output_size, input_size]
    rule: resample_backward(call, grad_output, 2, nearest({scales_w, scales_h}))
