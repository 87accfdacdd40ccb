# The op table. Each section is a family, whose rule functions are in aten_ops/rules/<family>.h.
# A row is named after the functional form of an op, and also yields its in-place and out forms.
# The expressions are C++, and see the op's arguments by their names in the schema.
#
#   rule     builds the result from graph values. `call` is the aten_ops::Call.
#   promote  for pointwise ops, how the operands are cast first: an aten_ops::Promotion.
#   when     the calls that the rule covers. PyTorch computes the others, or raises its error.
#   shape    a helper from aten_ops/*shapes.h, for an op that has no meta class in ATen. An op with
#            neither gets no kernel on the device, where PyTorch takes it apart or makes a view:
#            its rule is for FX graphs.
#   kernel   [cpu], [gpu] or both: where PyTorch's kernel is faster than the rule's nodes. A plan
#            then calls that kernel as one of its steps.
#   onnx     ONNX's own op for the call, from aten_ops/onnx_forms/. The exporter writes it in place
#            of the rule's nodes, unless the expression gives nothing. `file` is the aten_ops::File.
#   fixed    values of a scalar that become constants, besides its default.
#   lift     float arguments that become inputs of the graph, as scalars do.
#   optional tensor arguments that may be missing, although the schema does not say so.
#   random   true if the rule draws from Call::uniform.
#   checks   true if the rule calls Call::check, so that the op can fail on its values.
#   layer    true if the op applies a weight. The device prefers to cut a trace after such an op.
#   slow     true if each element costs about what it does in a sort. Traces are cut by their work.
#   float8   true if the rule takes or gives float8 tensors, as those of all views do.
#   recent   true if the oldest PyTorch that we support lacks the op.
#   schema   for an op of our own, which is defined as torch_ort::<name>.
#   unused   arguments that rightly appear in no expression.

pointwise:
  add.Tensor: &add {promote: Common, rule: self + alpha * other}
  add.Scalar: *add
  sub.Tensor: &sub {promote: Common, rule: self - alpha * other}
  sub.Scalar: *sub
  rsub.Scalar: &rsub {promote: Common, rule: other - alpha * self}
  rsub.Tensor:
    <<: *rsub
    when: not_bool(self) && not_bool(other) && (alpha.isIntegral(false) || floating(self))
    shape: promoted(other, self)
  mul.Tensor: &mul {promote: Common, rule: self * other}
  mul.Scalar: *mul
  div.Tensor: &div {promote: Float, rule: self / other}
  div.Scalar: *div
  div.Tensor_mode: &div_mode
    checks: true
    promote: 'rounding_mode ? Common : Float'
    when: not_bool(self) || !rounding_mode
    rule: divide(call, self, other, rounding_mode)
  div.Scalar_mode: *div_mode
  floor_divide:
    checks: true
    promote: Common
    when: not_bool(self)
    shape: promoted(self, other)
    rule: floor_divide(call, self, other)
  # PyTorch rounds a number to a half type first, and a remainder shows that many times over.
  remainder.Tensor: &remainder
    checks: true
    promote: Exact
    when: not_bool(self)
    rule: floored_remainder(call, widen(self), widen(other))
  remainder.Scalar: *remainder
  remainder.Scalar_Tensor:
    <<: *remainder
    when: not_bool(other) && !self.isComplex()
    shape: promoted(other, self)
  fmod.Tensor: &fmod
    checks: true
    promote: Exact
    when: not_bool(self)
    rule: truncated_remainder(call, widen(self), widen(other))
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
    onnx: cube(call, self, exponent)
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
  sin: {promote: Float, rule: sin(self)}
  cos: {promote: Float, rule: cos(self)}
  tanh: {promote: Float, rule: tanh(self)}
  erf: {promote: Float, when: not_double(self), rule: erf(self)}
  floor: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Floor, self)"}
  ceil: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Ceil, self)"}
  round: {promote: Common, when: not_bool(self), rule: "to_integer(Op::Round, self)"}
  round.decimals: {promote: Common, when: floating(self), rule: "round_to(self, decimals)"}
  trunc: {promote: Common, when: not_bool(self), rule: truncate(self)}
  nan_to_num: {shape: like(self), rule: "nan_to_num(self, nan, posinf, neginf)"}
  conj_physical: {shape: like(self), rule: self}
  heaviside: {promote: Exact, rule: "where(self == 0, values, cast(self > 0, self.dtype()))"}
  frac: {promote: Common, when: floating(self), rule: self - truncate(self)}
  isposinf: {when: floating(self), rule: self == kInfinity}
  isneginf: {when: floating(self), rule: self == -kInfinity}
  isnan: {shape: "like(self, at::kBool)", rule: self != self}
  isinf: {shape: "like(self, at::kBool)", rule: is_infinite(self)}
  signbit: {rule: "sign_bit(call, self)"}
  copysign.Tensor: &copysign {promote: Float, rule: "copy_sign(call, self, other)"}
  copysign.Scalar: *copysign
  ldexp.Tensor: {shape: "scaled_by_power(self, other)", rule: "ldexp(call, self, other)"}

  maximum: {promote: Exact, rule: "maximum(self, other)"}
  minimum: {promote: Exact, rule: "minimum(self, other)"}
  fmax: {promote: Exact, rule: "where((other != other) | (other < self), self, other)"}
  fmin: {promote: Exact, rule: "where((other != other) | (self < other), self, other)"}
  clamp:
    promote: Exact
    when: not_bool(self) && fits(min, self) && fits(max, self)
    rule: clamp(self, min, max)
    onnx: clip(call, self, min, max)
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
    when: fits(value, self)
    shape: under_mask(self, mask)
    rule: where(mask, cast(value, self.dtype()), self)
  masked_fill.Tensor:
    when: value.dim() == 0 && same_dtype(value, self)
    shape: under_mask(self, mask)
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
  bitwise_left_shift.Tensor:
    promote: Exact
    when: &shiftable not_bool(self) && !floating(self) && !floating(other)
    rule: shift(call, self, other, true)
  bitwise_right_shift.Tensor: {promote: Exact, when: *shiftable, rule: "shift(call, self, other, false)"}
  __lshift__.Tensor: &lshift
    {promote: Exact, when: *shiftable, shape: "promoted(self, other)", rule: "shift(call, self, other, true)"}
  __lshift__.Scalar: {<<: *lshift, when: &by_number not_bool(self) && !floating(self) && !other.isFloatingPoint()}
  __rshift__.Tensor: &rshift {<<: *lshift, rule: "shift(call, self, other, false)"}
  __rshift__.Scalar: {<<: *rshift, when: *by_number}
  logical_not: {shape: "logical({self})", rule: ~truth(self)}
  logical_and: {shape: &logical "logical({self, other})", rule: truth(self) & truth(other)}
  logical_or: {shape: *logical, rule: truth(self) | truth(other)}
  logical_xor: {shape: *logical, rule: truth(self) ^ truth(other)}

special:
  tan: {promote: Float, rule: sin(self) / cos(self)}
  sinh: {promote: Float, rule: sinh(self)}
  cosh: {promote: Float, rule: half_exp(self) + half_exp(-self)}
  asinh: {promote: Float, rule: asinh(self)}
  acosh: {promote: Float, rule: acosh(self)}
  atanh: {promote: Float, rule: 0.5 * (log1p(self) - log1p(-self))}
  exp2: {promote: Float, rule: "pow(2, self)"}
  log2: {promote: Float, when: not_double(self), rule: "log_in_base(self, std::numbers::ln2)"}
  log10: {promote: Float, when: not_double(self), rule: "log_in_base(self, std::numbers::ln10)"}
  hypot: {promote: Common, when: "floating(self, other)", rule: "hypot(self, other)"}
  logaddexp: {promote: Common, when: "floating(self, other)", rule: "log_add_exp(self, other)"}
  logaddexp2: {promote: Common, when: "floating(self, other)", rule: "log_add_exp2(self, other)"}
  xlogy.Tensor: {promote: Float, rule: "times_log(self, other, log(other))"}
  special_xlog1py: {promote: Float, rule: "times_log(self, other, log1p(other))"}
  special_entr: {promote: Float, rule: "where(self < 0, -kInfinity, times_log(-self, self, log(self)))"}
  logit: {promote: Float, shape: &like_float "like(self, float_dtype(self))", rule: "logit(self, eps)"}
  logit_backward:
    {promote: Self, when: "floating(grad_output, self)", rule: "logit_backward(grad_output, self, eps)"}
  atan: {promote: Float, rule: atan(self)}
  asin: {promote: Float, rule: atan(self / sqrt((1 - self) * (1 + self)))}
  acos: {promote: Float, rule: 2 * atan(sqrt((1 - self) / (1 + self)))}
  atan2: {promote: Float, rule: "atan2(self, other)"}
  angle:
    promote: Float
    shape: *like_float
    rule: where(is_nan(self), self, cast(self < 0, self.dtype()) * std::numbers::pi)
  sinc: {promote: Float, rule: sine_ratio(std::numbers::pi * self)}
  special_spherical_bessel_j0:
    {promote: Float, when: not_half(x), rule: "where(abs(x) == kInfinity, 0, sine_ratio(x))"}

gaussian:
  erfc: {when: not_double(self), kernel: [cpu], rule: erfc(in_float64(self))}
  erfinv: {when: not_double(self), kernel: [cpu], rule: erfinv(in_float64(self))}
  special_erfcx: &single {when: not_double(self) && not_half(self), rule: erfcx(in_float64(self))}
  special_log_ndtr: {<<: *single, rule: log_normal_cdf(in_float64(self))}
  special_ndtri: {<<: *single, kernel: [cpu], rule: normal_quantile(in_float64(self))}

gamma:
  lgamma: {when: not_double(self), kernel: [cpu], rule: lgamma(in_float64(self))}
  digamma: &approximate {when: not_double(self), rule: digamma(in_float64(self))}
  polygamma: {<<: *approximate, rule: "polygamma(n, in_float64(self))"}
  special_zeta:
    promote: Float
    when: not_double(self) && not_double(other)
    rule: zeta(in_float64(self), in_float64(other))

bessel:
  i0: {<<: *approximate, rule: "bessel_i(0, in_float64(self))"}
  special_i1: {<<: *approximate, rule: "bessel_i(1, in_float64(self))"}
  special_i0e: {<<: *approximate, rule: "scaled_bessel_i(0, in_float64(self))"}
  special_i1e: {<<: *approximate, rule: "scaled_bessel_i(1, in_float64(self))"}
  special_modified_bessel_i0: {<<: *single, rule: "bessel_i(0, in_float64(self))"}
  special_modified_bessel_i1: {<<: *single, rule: "bessel_i(1, in_float64(self))"}
  special_modified_bessel_k0: {<<: *single, rule: "bessel_k(0, in_float64(self))"}
  special_modified_bessel_k1: {<<: *single, rule: "bessel_k(1, in_float64(self))"}
  special_scaled_modified_bessel_k0:
    {when: &single_x not_double(x) && not_half(x), rule: "scaled_bessel_k(0, in_float64(x))"}
  special_scaled_modified_bessel_k1: {when: *single_x, rule: "scaled_bessel_k(1, in_float64(x))"}
  special_bessel_j0: {<<: *single, rule: "bessel_j(0, in_float64(self))"}
  special_bessel_j1: {<<: *single, rule: "bessel_j(1, in_float64(self))"}
  special_bessel_y0: {<<: *single, rule: "bessel_y(0, in_float64(self))"}
  special_bessel_y1: {<<: *single, rule: "bessel_y(1, in_float64(self))"}

activation:
  relu: {promote: Exact, when: not_bool(self), shape: like(self), rule: "apply(Op::Relu, {self})"}
  threshold: {promote: Self, when: floating(self), rule: "where(self <= threshold, value, self)"}
  threshold_backward:
    {promote: Self, when: floating(grad_output), rule: "where(self <= threshold, 0, grad_output)"}
  leaky_relu:
    promote: Self
    when: floating(self)
    rule: where(self > 0, self, self * negative_slope)
    onnx: leaky_relu(call, self, negative_slope)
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
    onnx: clip(call, self, min_val, max_val)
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
  hardsigmoid:
    promote: Self
    when: floating(self)
    rule: hard_sigmoid(self)
    onnx: activation(call, "HardSigmoid", self, {{"alpha", 1.0 / 6}, {"beta", 0.5}})
  hardsigmoid_backward:
    promote: Self
    when: floating(grad_output, self)
    rule: where((self > -3) & (self < 3), grad_output / 6, 0)
  hardswish:
    promote: Self
    when: floating(self)
    shape: like(self)
    rule: self * hard_sigmoid(self)
    onnx: activation(call, "HardSwish", self)
  hardswish_backward:
    promote: Self
    when: floating(grad_output, self)
    shape: promoted(grad_output, self)
    rule: where(self <= -3, 0, where(self < 3, grad_output * (self / 3 + 0.5), grad_output))
  hardshrink: {promote: Self, when: floating(self), rule: "where(abs(self) <= lambd, 0, self)"}
  hardshrink_backward:
    {promote: Self, when: "floating(grad_out, self)", rule: "where(abs(self) <= lambd, 0, grad_out)"}
  mish: {promote: Self, when: floating(self), rule: self * tanh(log1p(exp(self)))}
  mish_backward:
    promote: Self
    when: floating(grad_output, self)
    shape: promoted(grad_output, self)
    rule: grad_output * mish_slope(self)
  softshrink:
    {promote: Self, when: floating(self), rule: "self - clamp(self, -lambd, lambd)"}
  softshrink_backward:
    {promote: Self, when: "floating(grad_output, self)", rule: "where(abs(self) <= lambd, 0, grad_output)"}
  _prelu_kernel:
    promote: Self
    when: floating(self, weight)
    shape: promoted(self, weight)
    rule: where(self > 0, self, weight * self)
  _prelu_kernel_backward:
    promote: Self
    when: floating(grad_output, self, weight)
    shape: Results(2, elementwise({self, weight, grad_output}, self.scalar_type())[0])
    rule: Values{where(self > 0, grad_output, weight * grad_output), where(self > 0, 0, self * grad_output)}
  glu: {when: floating(self), rule: "glu(self, dim)"}
  glu_backward:
    when: floating(grad_output, self) && 2 * grad_output.numel() == self.numel() &&
          2 * grad_output.size(dim) == self.size(dim)
    shape: contiguous_like(self)
    rule: glu_backward(grad_output, self, dim)
  sigmoid: {promote: Float, rule: sigmoid(self), onnx: "gate(call, file, self)"}
  sigmoid_backward:
    {promote: Self, when: "floating(grad_output, output)", rule: grad_output * (1 - output) * output}
  tanh_backward:
    {promote: Self, when: "floating(grad_output, output)", rule: grad_output * (1 - output * output)}
  silu:
    promote: Self
    when: floating(self)
    rule: self / (1 + exp(-self))
    onnx: swish(call, file, self)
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
  mean.dim: {rule: "average(call, self, dim)", onnx: "reduce_mean(call, file, self, dim)"}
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
  aminmax:
    rule: Values{reduce_to_result(call, Op::ReduceMin, self, as_list(dim)),
                 reduce_to_result(call, Op::ReduceMax, self, as_list(dim))}
  nansum:
    when: &floating_result floating(self) && floating_or_none(dtype)
    shape: reduced(self, dim, keepdim, dtype)
    rule: total(call, where(is_nan(self), 0, self), dim)
  count_nonzero.dim_IntList:
    {shape: "reduced(self, dim, false, at::kLong)", rule: "total(call, cast(self, DType::Bool), dim)"}
  trace:
    when: floating(self) && self.dim() == 2
    shape: reduced(self, {}, false)
    rule: total(call, diagonal(self), {})
  prod:
    when: *floating_result
    shape: reduced(self, {}, false, dtype)
    rule: reduce_to_result(call, Op::ReduceProd, summand(call, self), {})
  prod.dim_int:
    when: *floating_result
    rule: reduce_to_result(call, Op::ReduceProd, summand(call, self), Ints{dim})
  var.correction:
    shape: &spread spread_results(self, dim, correction, keepdim, 1)
    rule: variance(call, self, dim, correction)
  std.correction: {shape: *spread, rule: "sqrt(variance(call, self, dim, correction))"}
  var_mean.correction:
    shape: &spread_and_mean spread_results(self, dim, correction, keepdim, 2)
    rule: Values{variance(call, self, dim, correction), center(call, self, dim)}
  std_mean.correction:
    shape: *spread_and_mean
    rule: Values{sqrt(variance(call, self, dim, correction)), center(call, self, dim)}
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
  _softmax:  # on cuda tensors, PyTorch leaves the cast from float16 to these ops and their gradients
    when: &widens_only_half floating(self) && (!half_to_float || self.scalar_type() == at::kHalf)
    rule: softmax(Op::Softmax, self, dim)
  _log_softmax: {when: *widens_only_half, rule: "softmax(Op::LogSoftmax, self, dim)"}
  _safe_softmax:
    when: floating(self) && self.dim() > 0 && !dtype
    shape: contiguous_like(self)
    rule: masked_softmax(widen(self), wrap_axis(dim, self.rank()))
  _softmax_backward_data:
    when: &same_as_output floating(grad_output, output) && grad_output.sizes() == output.sizes() &&
          (output.scalar_type() == input_dtype ||
           (output.scalar_type() == at::kFloat && input_dtype == at::kHalf))
    rule: softmax_backward(grad_output, output, dim)
  _log_softmax_backward_data:
    {when: *same_as_output, rule: "log_softmax_backward(grad_output, output, dim)"}
  linalg_vector_norm:
    fixed: {ord: &orders [0, 1, 2, kInfinity, -kInfinity]}
    rule: vector_norm(call, self, ord, dim)
  norm.ScalarOpt_dim: &norm {fixed: {p: *orders}, rule: "vector_norm(call, self, p, dim)"}
  norm.ScalarOpt_dim_dtype: *norm
  dist: {when: floating(self) && floating(other), rule: "distance(call, self, other, p)"}
  renorm: {when: floating(self), fixed: {p: *orders}, rule: "renorm(self, p, dim, maxnorm)"}

distance:
  _cdist_forward:
    when: p >= 0
    shape: distances(x1, x2)
    unused: [compute_mode]  # it permits a faster and less exact way
    rule: cross_distances(call, x1, x2, p)
  _pdist_forward:
    {when: p >= 0, kernel: [cpu, gpu], shape: distances(self), rule: "pair_distances(call, self, p)"}

scan:
  cumsum: {when: dtype != at::kBool, rule: "running_sum(call, self, dim)"}
  cumprod: {when: dtype != at::kBool, kernel: [cpu, gpu], rule: "running_product(call, self, dim)"}
  cummax: &cummax
    shape: with_indices(scanned(self, dim))
    kernel: [cpu, gpu]
    rule: running_extremum(self, dim, true)
  cummin: {<<: *cummax, rule: "running_extremum(self, dim, false)"}
  logcumsumexp:
    {when: floating(self), shape: "scanned(self, dim)", rule: "running(widen(self), dim, log_add_exp)"}

sorting:
  sort: &sort {slow: true, rule: "in_order(call, self, dim, descending)"}
  sort.stable: {<<: *sort, unused: [stable]}  # it always is
  topk: {slow: true, when: not_bool(self), unused: [k, sorted], rule: "in_order(call, self, dim, largest)"}
  kthvalue: &selection
    slow: true
    when: not_bool(self)
    shape: selected(self, dim, keepdim, k)
    kernel: [cpu, gpu]
    rule: kth_least(call, self, k, dim)
  median.dim: &median
    {<<: *selection, shape: "selected(self, dim, keepdim, 1)", rule: "median(call, self, dim, false)"}
  nanmedian.dim: {<<: *median, rule: "median(call, self, dim, true)"}
  median: &median_of_all
    slow: true
    when: not_bool(self) && self.numel() > 0
    shape: reduced(self, {}, false)
    kernel: [cpu, gpu]
    rule: median(call, flatten(self), 0, false)[0]
  nanmedian: {<<: *median_of_all, rule: "median(call, flatten(self), 0, true)[0]"}
  mode: {slow: true, shape: "selected(self, dim, keepdim, 1)", rule: "most_frequent(call, self, dim)"}
  searchsorted.Tensor: &search
    checks: true
    promote: Exact
    when: '!side || *side == "right" || (*side == "left" && !right)'
    shape: searched(sorted_sequence, self.sizes(), out_int32, sorter)
    rule: search_sorted(call, sorted_sequence, self, right || side == "right", sorter)
  searchsorted.Scalar: {<<: *search, shape: "searched(sorted_sequence, {}, out_int32, sorter)"}
  bucketize.Tensor:
    promote: Exact
    when: boundaries.dim() == 1
    shape: searched(boundaries, self.sizes(), out_int32)
    rule: search_sorted(call, boundaries, self, right, {})
  isin.Tensor_Tensor:
    {promote: Exact, unused: [assume_unique], rule: "is_among(elements, test_elements, invert)"}
  isin.Tensor_Scalar:
    {promote: Exact, unused: [assume_unique], rule: (elements == test_element) ^ invert}
  histc:
    checks: true
    when: not_bool(self) && bins > 0 && min.toDouble() <= max.toDouble()
    shape: sized(bins, self.scalar_type())
    rule: histogram(call, self, min, max)

creation:
  # These leave the casting and broadcasting of their one value to Call::conform.
  copy: {float8: true, unused: [self], rule: src}
  _to_copy: &same {float8: true, rule: self}
  clone: *same
  lift_fresh_copy: *same
  fill.Scalar: {when: "fits(value, self)", shape: like(self), rule: value}
  fill.Tensor: {when: value.dim() == 0, shape: like(self), rule: value}
  zero: {shape: like(self), rule: "literal(call, 0)"}
  zeros: {rule: "literal(call, 0)"}
  empty.memory_format: {rule: "literal(call, 0)"}
  empty_strided: {unused: [stride], rule: "literal(call, 0)"}
  empty_permuted: {unused: [physical_layout], rule: "literal(call, 0)"}
  new_empty_strided: {unused: [self, stride], rule: "literal(call, 0)"}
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
  linspace.out:
    when: not_bool(out) && fits(start, out) && fits(end, out)
    shape: filling(out, steps)
    rule: linspace(call, start, end)
  logspace.out:
    when: floating(out)
    shape: filling(out, steps)
    rule: pow(base, evenly_spaced(call, start, end, DType::Float64))
  eye.out: {shape: "filling(out, {n, n})", rule: identity_matrix(call)}
  eye.m_out: {shape: "filling(out, {n, m})", rule: identity_matrix(call)}
  channel_shuffle:
    when: self.dim() > 2 && groups > 0 && self.size(1) % groups == 0 && self.numel() > 0
    shape: Results{same_as(self)}
    rule: shuffle_channels(self, groups)
  cat: {rule: "concatenate(call, tensors, dim)"}
  roll:
    when: shifts.size() == std::max<size_t>(dims.size(), 1)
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
  slice.Tensor:
    rule: slice_of(call, self, dim, start, step)
    onnx: clamped_slice(call, self, dim, start, end, step)
  select.int: {rule: "select(call, self, dim, index)", onnx: "gather_one(call, self, dim, index)"}
  split.Tensor: &split
    {unused: [split_size], rule: "split(call, self, dim)", onnx: "split_apart(call, self, dim)"}
  split_with_sizes: {<<: *split, unused: [split_sizes]}
  unbind.int: {rule: "split(call, self, dim)"}
  slice_scatter: {unused: [end], rule: "slice_scatter(self, src, dim, start, step)"}
  select_scatter: {rule: "select_scatter(self, src, dim, index)"}
  diagonal: {rule: "diagonal_of(call, self, offset, dim1, dim2)"}
  diagonal_scatter: {rule: "diagonal_scatter(self, src, offset, dim1, dim2)"}
  unfold: {rule: "unfold(call, self, dimension, step)"}
  repeat: {rule: "repeat(call, self, repeats)"}
  constant_pad_nd:
    {rule: "pad_with(call, self, pad, value)", onnx: "padded_with(call, self, pad, value)"}

indexing:
  index_select:
    checks: true
    shape: index_select_result(self, dim, index)
    rule: select_indices(call, self, dim, index)
    onnx: gather_from_start(call, file, "Gather", self, dim, index)
  take:
    checks: true
    when: index.scalar_type() == at::kLong && can_index(self, index)
    shape: sized(index.sizes(), self.scalar_type())
    rule: take(call, self, index)
  nonzero_static:
    shape: sized({size, self.dim()}, at::kLong)
    rule: first_nonzeros(call, self, fill_value)
  gather:
    checks: true
    when: can_index(self, index)
    unused: [sparse_grad]
    rule: gather_along(call, self, dim, index)
    onnx: gather_from_start(call, file, "GatherElements", self, dim, index)
  index.Tensor:
    checks: true
    when: integer_indices(self, indices)
    rule: advanced_index(call, self, indices)
    onnx: gather_at(call, self, indices)

scatter:
  scatter.src: &scatter
    checks: true
    when: can_index(self, index)
    rule: scatter_along(call, self, dim, index, src)
  scatter.reduce: {<<: *scatter, rule: "scatter_along(call, self, dim, index, src, {reduce})"}
  scatter.value: &scatter_value
    checks: true
    when: can_index(self, index) && fits(value, self)
    rule: scatter_along(call, self, dim, index, value)
  scatter.value_reduce:
    {<<: *scatter_value, rule: "scatter_along(call, self, dim, index, value, {reduce})"}
  scatter_add: {<<: *scatter, rule: 'scatter_along(call, self, dim, index, src, {"add"})'}
  scatter_reduce.two:
    checks: true
    when: &reducible can_index(self, index) && not_bool(self) && (floating(self) || reduce != "mean")
    rule: scatter_along(call, self, dim, index, src, {reduce, include_self})
  index_copy:
    checks: true
    when: can_index(self, index)
    rule: scatter_slices(call, self, dim, index, source)
  index_add:
    checks: true
    when: can_index(self, index) && fits(alpha, self) && not_bool(self)
    rule: scatter_slices(call, self, dim, index, scaled(source, alpha), {"add"})
  index_reduce:
    checks: true
    when: *reducible
    rule: scatter_slices(call, self, dim, index, source, {reduce, include_self})
  index_fill.int_Scalar: &index_fill
    checks: true
    when: fits(value, self)
    shape: index_fill_result(self, dim, index)
    rule: index_fill(call, self, dim, index, value)
  index_fill.int_Tensor: {<<: *index_fill, when: "value.dim() == 0 && same_dtype(value, self)"}
  index_put: &index_put
    checks: true
    when: can_put(self, indices, values)
    rule: index_put(call, self, indices, values, accumulate)
  _index_put_impl: {<<: *index_put, shape: like(self), unused: [unsafe]}
  put:
    checks: true
    when: index.scalar_type() == at::kLong && can_index(self, index) && same_dtype(self, source) &&
          index.numel() == source.numel() && (accumulate || any_writer_may_win())
    shape: like(self)
    rule: put(call, self, index, source, accumulate)
  masked_scatter:
    checks: true
    when: same_dtype(self, source) && can_index(source, self)
    shape: under_mask(self, mask)
    rule: masked_scatter(call, self, mask, source)
  unfold_backward:
    when: step > 0
    shape: summed_windows(grad_in, input_sizes, dim, size)
    rule: unfold_backward(call, grad_in, dim, step)

embedding:
  embedding:
    checks: true
    shape: embedding_result(weight, indices)
    unused: [padding_idx, scale_grad_by_freq, sparse]  # they only affect the gradient
    rule: select_indices(call, weight, 0, indices)
    onnx: gather_from_start(call, file, "Gather", weight, 0, indices)
  embedding_dense_backward:
    checks: true
    shape: embedding_gradient(grad_output, indices, num_weights)
    rule: embedding_backward(call, grad_output, indices, padding_idx, scale_grad_by_freq)
  embedding_renorm:
    checks: true
    when: floating(self) && !embedding_result(self, indices).empty()
    shape: like(self)
    rule: renorm_rows(call, self, indices, max_norm, norm_type)
  _embedding_bag: &bag
    checks: true
    shape: bag_results(weight, indices, offsets, mode, per_sample_weights, include_last_offset)
    unused: [scale_grad_by_freq, sparse]
    rule: embedding_bag(call, weight, indices, offsets, mode, per_sample_weights, padding_idx)
  _embedding_bag_forward_only: *bag
  _embedding_bag_backward:
    checks: true
    when: '!scale_grad_by_freq && !sparse'
    shape: bag_gradient(grad, indices, offsets, bag_size, maximum_indices, num_weights, mode,
                        per_sample_weights)
    unused: [offset2bag]  # the CPU's forward kernel may leave it empty
    rule: bag_backward(call, grad, indices, offsets, bag_size, maximum_indices, mode,
                       per_sample_weights, padding_idx)
  _embedding_bag_per_sample_weights_backward:
    checks: true
    when: mode == 0
    shape: bag_scales_gradient(grad, weight, indices, offsets)
    unused: [offset2bag]
    rule: bag_scales_backward(call, grad, weight, indices, offsets, padding_idx)

random:
  uniform:
    random: true
    when: floating(self) && from <= to && fits(at::Scalar(from), self) &&
          fits(at::Scalar(to), self) && fits(at::Scalar(to - from), self) &&
          std::isfinite(to - from)
    shape: like(self)
    lift: [from, to]
    rule: uniform_between(call, from, to)
  rand: &rand {random: true, rule: uniform_below_one(call), onnx: 'draw(call, file, "RandomUniformLike")'}
  rand_like: {<<: *rand, unused: [self]}
  normal_functional:
    random: true
    when: floating(self) && std >= 0
    shape: like(self)
    lift: [mean, std]
    rule: normal(call, mean, std)
  randn: &randn {random: true, rule: standard_normal(call), onnx: 'draw(call, file, "RandomNormalLike")'}
  randn_like: {<<: *randn, unused: [self]}
  bernoulli.p:
    {random: true, when: p >= 0 && p <= 1, shape: like(self), lift: [p], rule: "bernoulli(call, p)"}
  bernoulli.Tensor:
    checks: true
    random: true
    when: floating(p) && broadcasts_to(p, self.sizes())
    shape: like(self)
    rule: bernoulli(call, checked_chance(call, p))
  bernoulli:
    checks: true
    random: true
    when: floating(self)
    shape: contiguous_like(self)
    rule: bernoulli(call, checked_chance(call, self))
  normal.Tensor_float:
    {random: true, when: floating(mean) && std >= 0, shape: contiguous_like(mean), lift: [std], rule: "normal(call, mean, std)"}
  normal.float_Tensor:
    checks: true
    random: true
    when: floating(std)
    shape: contiguous_like(std)
    lift: [mean]
    rule: &normal normal(call, mean, checked_deviation(call, std))
  normal.Tensor_Tensor:
    checks: true
    random: true
    when: floating(mean, std)
    shape: contiguous_like(promoted(mean, std))
    rule: *normal
  normal.float_float:
    {random: true, when: floating_or_none(dtype) && std >= 0, lift: [mean, std], rule: "normal(call, mean, std)"}
  log_normal:
    {random: true, when: floating(self) && std > 0, shape: like(self), lift: [mean, std], rule: "exp(normal(call, mean, std))"}
  exponential:
    {random: true, when: floating(self) && lambd > 0, shape: like(self), lift: [lambd], rule: -log(open_uniform(call)) / lambd}
  cauchy:
    {random: true, when: floating(self) && sigma > 0, shape: like(self), lift: [median, sigma], rule: "cauchy(call, median, sigma)"}
  geometric:
    random: true
    when: not_bool(self) && p > 0 && p < 1
    shape: like(self)
    lift: [p]
    rule: ceil(log(open_uniform(call)) / log1p(-p))
  random.from:
    random: true
    when: to && has_integers(self.scalar_type(), from, *to)
    shape: like(self)
    rule: integer_between(call, from, to.value())
  randint: &randint
    random: true
    when: has_integers(dtype.value_or(at::kLong), 0, high)
    rule: integer_between(call, 0, high)
  randint.generator: *randint
  randint.low: &randint_low
    random: true
    when: has_integers(dtype.value_or(at::kLong), low, high)
    rule: integer_between(call, low, high)
  randint.low_generator: *randint_low
  randint_like: &randint_like {<<: *randint, when: "has_integers(dtype.value_or(self.scalar_type()), 0, high)"}
  randint_like.generator: {<<: *randint_like, recent: true}
  randint_like.low_dtype: &randint_like_low
    {<<: *randint_low, when: "has_integers(dtype.value_or(self.scalar_type()), low, high)"}
  randint_like.low_generator_dtype: {<<: *randint_like_low, recent: true}
  randperm.generator_out:
    {random: true, slow: true, when: is_index(out), shape: "filling(out, n)", rule: permutation(call)}
  multinomial:
    checks: true
    random: true
    shape: multinomial_result(self, num_samples, replacement)
    rule: multinomial(call, self, replacement)
  rrelu_with_noise_functional: &rrelu
    random: true
    when: floating(self, noise) && self.sizes() == noise.sizes() && lower.toDouble() <= upper.toDouble()
    rule: randomized_relu(call, self, noise, lower, upper, training)
  rrelu_with_noise: {<<: *rrelu, shape: "rrelu_results(self, noise, training)"}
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
    checks: true
    when: fits_classes(self, target, weight)
    rule: nll_loss(call, self, {call, self, target, weight, ignore_index}, reduction)
  nll_loss2d_forward: {<<: *nll_loss, shape: "spatial_nll_results(self, target, reduction)"}
  nll_loss_backward: &nll_loss_backward
    checks: true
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
    when: floating(self, target) && beta >= 0
    shape: loss_result(self, target, reduction)
    rule: reduce_loss(smooth_l1(self - target, beta), reduction)
  smooth_l1_loss_backward:
    <<: *loss_backward
    rule: loss_gradient(grad_output, smooth_l1_slope(self - target, beta), reduction)
  huber_loss:
    promote: Self
    when: floating(self, target) && delta > 0
    shape: loss_result(self, target, reduction)
    rule: reduce_loss(huber(self - target, delta), reduction)
  huber_loss_backward:
    <<: *loss_backward
    rule: loss_gradient(grad_output, minimum(maximum(self - target, -delta), delta), reduction)
  multi_margin_loss:
    checks: true
    when: p.equal(1) || p.equal(2)
    fixed: {p: [2]}
    shape: margin_loss_result(self, target, weight, reduction)
    rule: multi_margin_loss(call, self, target, p, margin, weight, reduction)
  binary_cross_entropy:
    checks: true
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

head:
  head_loss:
    checks: true
    schema: (Tensor hidden, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index,
             float smoothing, float scale, float cap, int blocks, SymInt block_rows)
             -> (Tensor, Tensor, Tensor, Tensor)
    when: is_plain_linear(hidden, weight, bias) && target.scalar_type() == at::kLong && blocks > 0 && block_rows > 0
    shape: head_results(hidden, weight, target)
    rule: head_loss(call, hidden, {weight, bias, smoothing, scale, cap}, target, weight.size(0),
                    ignore_index, blocks, block_rows)

linear:
  bmm: &matmul {when: "floating(self, mat2)", rule: "matmul(self, mat2)"}
  mm: {<<: *matmul, layer: true}
  dot:
    when: floating(self, tensor) && self.dim() == 1 && self.sizes() == tensor.sizes()
    shape: reduced(self, {}, false)
    rule: reshape(sum(widen(self) * widen(tensor), {0}), {})
  vdot:
    when: floating(self, other) && self.dim() == 1 && self.sizes() == other.sizes()
    shape: reduced(self, {}, false)
    rule: reshape(sum(widen(self) * widen(other), {0}), {})
  linalg_cross: {when: "not_bool(self) && same_dtype(self, other)", rule: "cross(self, other, dim)"}
  addmv:
    when: floating(self, mat, vec)
    fixed: {beta: [0]}
    rule: add_bias(flatten(matmul(widen(mat), unsqueeze(widen(vec), 1))), self, beta, alpha)
  addr:
    when: floating(self, vec1, vec2) && vec1.dim() == 1 && vec2.dim() == 1
    fixed: {beta: [0]}
    shape: plus_bias(self, {vec1.size(0), vec2.size(0)})
    rule: add_bias(unsqueeze(widen(vec1), 1) * widen(vec2), self, beta, alpha)
  addbmm:
    when: floating(self, batch1, batch2) && batch1.dim() == 3 && batch2.dim() == 3 &&
          batch1.size(0) == batch2.size(0) && batch1.size(2) == batch2.size(1)
    fixed: {beta: [0]}
    shape: plus_bias(self, {batch1.size(1), batch2.size(2)})
    rule: add_bias(summed_products(widen(batch1), widen(batch2)), self, beta, alpha)
  addmm:
    layer: true
    when: floating(self, mat1, mat2) && mat1.dim() == 2 && mat2.dim() == 2 &&
          broadcasts_to(self, {mat1.size(0), mat2.size(1)})
    fixed: {beta: [0]}
    rule: add_product(call, self, mat1, mat2, beta, alpha)
  baddbmm:
    when: floating(self, batch1, batch2)
    fixed: {beta: [0]}
    rule: add_product(call, self, batch1, batch2, beta, alpha)
  # backend/ops/linear.cpp decides when aten::linear becomes this.
  linear:
    layer: true
    schema: (Tensor input, Tensor weight, Tensor? bias) -> Tensor
    when: is_plain_linear(input, weight, bias)
    shape: linear_result(input, weight)
    rule: linear(call, input, weight, bias)
  _int_mm: {layer: true, shape: "int8_product(self, mat2)", rule: "int_matmul(self, mat2)"}
  _convert_weight_to_int4pack:
    shape: packed_int4(self, innerKTiles)
    rule: pack_int4(self, call.result().shape)
  _weight_int4pack_mm:
    layer: true
    shape: product_with_int4(self, mat2, qGroupSize, qScaleAndZeros)
    rule: int4_matmul(self, mat2, qScaleAndZeros, qGroupSize)
  _weight_int4pack_mm_for_cpu:
    layer: true
    shape: product_with_cpu_int4(self, mat2, qGroupSize, qScaleAndZeros)
    rule: int4_matmul(self, mat2, qScaleAndZeros, qGroupSize, cpu_int4_block())
  _scaled_mm:
    layer: true
    float8: true
    when: '!is_given(scale_result)'
    shape: scaled_product(self, mat2, scale_a, scale_b, bias, out_dtype)
    rule: scaled_matmul({self, mat2, scale_a, scale_b, bias}, call.result().dtype, use_fast_accum)
  _grouped_mm:
    checks: true
    layer: true
    when: '!is_given(bias) && out_dtype.value_or(self.scalar_type()) == self.scalar_type()'
    shape: grouped_product(self, mat2, offs)
    rule: grouped_product(call, self, mat2, offs)
  # These stand for the ops of Transformers that have the same arguments.
  experts_mm:
    checks: true
    schema: (Tensor input, Tensor weight, Tensor offs) -> Tensor
    shape: grouped_product(input, weight, offs)
    rule: grouped_product(call, input, weight, offs)
  experts_mm_backward:
    checks: true
    schema: (Tensor input, Tensor weight, Tensor offs, Tensor grad_output) -> (Tensor, Tensor)
    shape: grouped_gradients(input, weight, offs, grad_output)
    rule: grouped_gradients(call, input, weight, offs, grad_output)

quantized:
  _weight_int8pack_mm:
    layer: true
    shape: product_with_int8(self, mat2, scales)
    rule: quantized_matmul(self, {mat2, unsqueeze(scales, 1), {}, "int8", 0}, false)
  # runtime/graph/quantized.h explains the arguments of these two, and of the convolution.
  quantized_linear:
    layer: true
    schema: (Tensor input, Tensor codes, Tensor scales, Tensor? zeros, str format, int block,
             Tensor? bias, bool may_round) -> Tensor
    shape: quantized_product(input, dequantized(codes, scales, zeros, format, block), block, bias)
    rule: quantized_linear(call, input, {codes, scales, zeros, format, block}, bias, may_round)
    onnx: product_by_blocks(call, input, {codes, scales, zeros, format, block}, bias, may_round)
  dequantize_rows:
    schema: (Tensor codes, Tensor scales, Tensor? zeros, str format, int block) -> Tensor
    shape: dequantized(codes, scales, zeros, format, block)
    rule: dequantize({codes, scales, zeros, format, block})
  # Bytes that stand for 256 levels, with a scale for each block of them in the order of memory.
  dequantize_by_table:
    schema: (Tensor codes, Tensor levels, Tensor scales, int block, Tensor? offset) -> Tensor
    shape: looked_up(codes, levels, scales, block, offset)
    rule: dequantize_by_table(codes, levels, scales, block, offset)
  integer_convolution:
    layer: true
    schema: (Tensor input, Tensor weight, Tensor zero, SymInt[] stride, SymInt[] padding,
             SymInt[] dilation) -> Tensor
    shape: integer_convolution_result(input, weight, zero, {stride, padding, dilation, false, {0}, 1})
    rule: int_conv(input, weight, zero, call.result().shape,
                   convolution_attributes(input, stride, padding, dilation, 1))
    onnx: convolution_of_integers(call, input, weight, zero,
                                  convolution_attributes(input, stride, padding, dilation, 1))

attention:
  # Despite its name, PyTorch sends the fused attention of every device but CUDA and XPU here.
  _scaled_dot_product_flash_attention_for_cpu:
    when: &plain_attention dropout_p == 0 && plain_attention(query, key, value, attn_mask)
    shape: attention_results(query)
    rule: attention({query, key, value, attn_mask, is_causal, scale})
    onnx: fused_attention(call, file, query, key, value, attn_mask, is_causal, scale)
  _scaled_dot_product_flash_attention_for_cpu_backward:
    when: *plain_attention
    shape: attention_gradient_results(grad_out, query, key, value, out, logsumexp)
    rule: attention_gradients({query, key, value, attn_mask, is_causal, scale}, grad_out, out, logsumexp)
  # This one has results in which to hand a seed to its backward op.
  _scaled_dot_product_efficient_attention:
    random: true
    when: dropout_p > 0 && dropout_p < 1 && plain_attention(query, key, value, attn_bias)
    shape: dropout_attention_results(query, compute_log_sumexp)
    rule: dropout_attention(call, {query, key, value, attn_bias, is_causal, scale}, dropout_p)
  _scaled_dot_product_efficient_attention_backward:
    random: true  # so that TORCH_ORT_CHECK does not hand our seed to PyTorch's kernel
    when: dropout_p > 0 && dropout_p < 1 && plain_attention(query, key, value, attn_bias) &&
          !grad_input_mask[3]
    shape: dropout_attention_gradient_results(grad_out_, query, key, value, out, logsumexp)
    rule: dropout_attention_backward(grad_out_, {query, key, value, attn_bias, is_causal, scale},
                                     out, logsumexp, {dropout_p, philox_seed, philox_offset})
    optional: [attn_bias]

recurrent:
  # backend/ops/recurrent_layers.cpp makes nn.LSTM and nn.GRU of these, and has checked the sizes.
  recurrence:
    schema: (Tensor input, Tensor state, Tensor w_ih, Tensor w_hh, Tensor b_ih, Tensor b_hh,
             Tensor? active, bool is_lstm, bool reverse) -> Tensor
    shape: sized({input.size(0) + is_lstm, state.size(0), w_hh.size(1)}, state.scalar_type())
    rule: recurrence({input, state, w_ih, w_hh, b_ih, b_hh, active, is_lstm, reverse})
  recurrence_with_gates:
    schema: (Tensor input, Tensor state, Tensor w_ih, Tensor w_hh, Tensor b_ih, Tensor b_hh,
             Tensor? active, bool is_lstm, bool reverse) -> (Tensor, Tensor)
    shape: states_and_gates(input, w_hh, is_lstm)
    rule: recurrence_with_gates({input, state, w_ih, w_hh, b_ih, b_hh, active, is_lstm, reverse})
  recurrence_backward:
    schema: (Tensor input, Tensor state, Tensor w_ih, Tensor w_hh, Tensor b_ih, Tensor b_hh,
             Tensor? active, bool is_lstm, bool reverse, Tensor? gates, Tensor states,
             Tensor grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
    shape: each_contiguous({input, state, w_ih, w_hh, b_ih, b_hh})
    rule: recurrence_gradients({input, state, w_ih, w_hh, b_ih, b_hh, active, is_lstm, reverse},
                               gates, states, grad)

normalization:
  native_layer_norm:
    shape: layer_norm_results(input, normalized_shape, weight, bias)
    rule: layer_norm(input, normalized_shape, weight, bias, eps)
  native_layer_norm_backward:
    shape: masked(layer_norm_gradients(grad_out, input, normalized_shape, mean, rstd, weight, bias),
                  output_mask)
    rule: layer_norm_backward(grad_out, input, normalized_shape, mean, rstd, weight)
  native_batch_norm: &native_batch_norm
    shape: batch_norm_results(input, {weight, bias, running_mean, running_var}, training)
    lift: [momentum]
    rule: &batch_norm
      batch_norm(call, input, weight, bias, running_mean, running_var, training, momentum, eps)
  _native_batch_norm_legit: *native_batch_norm
  _native_batch_norm_legit_functional: {lift: [momentum], rule: *batch_norm}
  _native_batch_norm_legit.no_stats:
    when: training
    shape: batch_norm_results(input, {weight, bias, {}, {}}, training)
    lift: [momentum]
    rule: batch_norm(call, input, weight, bias, {}, {}, training, momentum, eps)
  _native_batch_norm_legit_no_training:
    unused: [momentum]
    rule: batch_norm_inference(call, input, weight, bias, running_mean, running_var, eps)
  _batch_norm_with_update_functional:
    lift: [momentum]
    rule: with_reserve(batch_norm(call, input, weight, bias, running_mean, running_var, true, momentum, eps))
  native_batch_norm_backward:
    shape: 'masked(batch_norm_gradients(grad_out, input, weight, train ? save_mean : running_mean,
                                        train ? save_invstd : running_var), output_mask)'
    rule: batch_norm_backward(grad_out, input, weight,
                              {running_mean, running_var, save_mean, save_invstd}, train, eps)
  native_group_norm:
    shape: group_norm_results(input, {weight, bias}, {N, C, HxW}, group)
    rule: group_norm(input, weight, bias, HxW, group, eps)
    onnx: instance_norm_of_groups(call, file, input, weight, bias, group, eps)
  native_group_norm_backward:
    shape: masked(group_norm_gradients(grad_out, input, mean, rstd, weight, {N, C, HxW}, group),
                  output_mask)
    rule: group_norm_backward(grad_out, input, mean, rstd, weight, HxW, group)
  _weight_norm_interface:
    shape: weight_norm_results(v, g, dim)
    rule: weight_norm(v, g, dim)
  _weight_norm_interface_backward:
    shape: weight_norm_gradients(grad_w, saved_v, saved_g, saved_norms, dim)
    rule: weight_norm_backward(grad_w, saved_v, saved_g, saved_norms, dim)

convolution:
  convolution: &convolution
    layer: true
    when: not_double(input)
    shape: convolution_result(input, weight, bias,
                              {stride, padding, dilation, transposed, output_padding, groups})
    rule: convolve(call, input, weight, bias, transposed, output_padding,
                   convolution_attributes(input, stride, padding, dilation, groups))
    onnx: '!transposed ? Formed() :
           transposed_convolution(call, input, weight, bias, output_padding,
                                  convolution_attributes(input, stride, padding, dilation, groups))'
  # TorchScript traces, and PyTorch's formula for a second gradient, come this way.
  convolution_overrideable: *convolution
  convolution_backward:
    when: not_double(input)
    shape: masked(convolution_gradients(grad_output, input, weight,
                                        {stride, padding, dilation, transposed, output_padding, groups}),
                  output_mask)
    unused: [bias_sizes]
    rule: convolution_backward(grad_output, input, weight, transposed, output_padding,
                               convolution_attributes(input, stride, padding, dilation, groups))
  im2col:
    shape: columns_of_image(self, {kernel_size, stride, padding, dilation})
    rule: image_to_columns(call, self, kernel_size, {2, stride, padding, dilation})
  col2im:
    shape: image_of_columns(self, output_size, {kernel_size, stride, padding, dilation})
    kernel: [cpu, gpu]
    rule: columns_to_image(call, self, kernel_size, {2, stride, padding, dilation})

pooling:
  max_pool2d_with_indices:
    when: floating(self)
    rule: max_pool_images(call, self,
                          pooling_attributes(2, kernel_size, stride, padding, dilation, ceil_mode))
  max_pool3d_with_indices:
    shape: with_indices(pooled(self, 3, {kernel_size, stride, padding, dilation}, ceil_mode))
    kernel: [cpu]
    rule: max_pool_volumes(call, self,
                           pooling_attributes(3, kernel_size, stride, padding, dilation, ceil_mode))
  adaptive_max_pool2d:
    {when: floating(self), unused: [output_size], kernel: [cpu], rule: "adaptive_max_pool(call, self, 2)"}
  adaptive_max_pool3d:
    {when: floating(self), unused: [output_size], kernel: [cpu], rule: "adaptive_max_pool(call, self, 3)"}
  max_pool2d_with_indices_backward:
    checks: true
    when: floating(grad_output, self)
    rule: max_pool_images_backward(call, grad_output, indices,
                                   pooling_attributes(2, kernel_size, stride, padding, dilation, ceil_mode))
  max_pool3d_with_indices_backward:
    checks: true
    when: floating(grad_output, self)
    unused: [kernel_size, stride, padding, dilation, ceil_mode]  # the indices say it all
    shape: gradient_of(self, grad_output, unpooled(grad_output, indices, last_sizes(grad_output, 3), 3))
    rule: unpool(call, grad_output, indices, 3, "add")
  adaptive_max_pool2d_backward:
    checks: true
    when: floating(grad_output, self)
    rule: unpool(call, grad_output, indices, 2, "add")
  adaptive_max_pool3d_backward:
    checks: true
    when: floating(grad_output, self)
    rule: unpool(call, grad_output, indices, 3, "add")
  max_unpool2d:
    checks: true
    when: any_writer_may_win()
    shape: unpooled(self, indices, output_size, 2)
    rule: unpool(call, self, indices, 2, "")
  max_unpool3d:
    checks: true
    when: stride.size() == 3 && padding.size() == 3 && std::ranges::min(stride) > 0 &&
          any_writer_may_win()
    shape: unpooled(self, indices, output_size, 3)
    rule: unpool(call, self, indices, 3, "")
  avg_pool2d:
    when: floating(self)
    rule: average_pool(self, sliding_windows(self, call.result().shape, 2, kernel_size, stride,
                                             padding, count_include_pad), divisor_override)
    onnx: average_pooling(call, self, 2,
                          {kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override})
  avg_pool2d_backward:
    when: floating(grad_output, self)
    unused: [ceil_mode]  # it shows in the gradient's sizes
    rule: average_pool_backward(grad_output, sliding_windows(self, grad_output.shape(), 2, kernel_size,
                                stride, padding, count_include_pad), divisor_override)
  _adaptive_avg_pool2d:
    shape: resized(self, output_size, 2)
    rule: average_pool(self, adaptive_windows(self, call.result().shape, 2), {})
    onnx: adaptive_average_pooling(call, file, self)
  _adaptive_avg_pool2d_backward:
    shape: gradient_of(self, grad_output, resized(self, last_sizes(grad_output, 2), 2))
    rule: average_pool_backward(grad_output, adaptive_windows(self, grad_output.shape(), 2), {})
  avg_pool3d:
    when: floating(self)
    rule: average_pool(self, sliding_windows(self, call.result().shape, 3, kernel_size, stride,
                                             padding, count_include_pad), divisor_override)
    onnx: average_pooling(call, self, 3,
                          {kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override})
  avg_pool3d_backward:
    when: floating(grad_output, self)
    unused: [ceil_mode]
    rule: average_pool_backward(grad_output, sliding_windows(self, grad_output.shape(), 3, kernel_size,
                                stride, padding, count_include_pad), divisor_override)
  _adaptive_avg_pool3d:
    shape: contiguous(resized(self, output_size, 3))
    rule: average_pool(self, adaptive_windows(self, call.result().shape, 3), {})
  _adaptive_avg_pool3d_backward:
    shape: contiguous(gradient_of(self, grad_output, resized(self, last_sizes(grad_output, 3), 3)))
    rule: average_pool_backward(grad_output, adaptive_windows(self, grad_output.shape(), 3), {})

resampling:
  flip: {shape: "flipped(self, dims)", rule: "flip(self, dims)"}
  reflection_pad1d: &reflection_pad
    when: floating(self)
    rule: resample(call, self, std::ssize(padding) / 2, reflecting(padding))
  reflection_pad2d: {<<: *reflection_pad, shape: "padded(self, padding, 2, true)"}
  reflection_pad3d: {<<: *reflection_pad, shape: "padded(self, padding, 3, true)"}
  reflection_pad1d_backward: &reflection_pad_backward
    when: floating(grad_output, self)
    rule: resample_backward(call, grad_output, std::ssize(padding) / 2, reflecting(padding))
  reflection_pad2d_backward:
    {<<: *reflection_pad_backward, shape: "gradient_of(self, grad_output, padded(self, padding, 2, true))"}
  reflection_pad3d_backward:
    {<<: *reflection_pad_backward, shape: "gradient_of(self, grad_output, padded(self, padding, 3, true))"}
  replication_pad1d: &replication_pad
    when: floating(self)
    rule: resample(call, self, std::ssize(padding) / 2, replicating(padding))
  replication_pad2d: {<<: *replication_pad, shape: "padded(self, padding, 2, false)"}
  replication_pad3d: {<<: *replication_pad, shape: "padded(self, padding, 3, false)"}
  replication_pad1d_backward: &replication_pad_backward
    when: floating(grad_output, self)
    rule: resample_backward(call, grad_output, std::ssize(padding) / 2, replicating(padding))
  replication_pad2d_backward:
    {<<: *replication_pad_backward, shape: "gradient_of(self, grad_output, padded(self, padding, 2, false))"}
  replication_pad3d_backward:
    {<<: *replication_pad_backward, shape: "gradient_of(self, grad_output, padded(self, padding, 3, false))"}

  upsample_nearest1d: &up
    {when: floating(self), unused: [output_size], rule: "resample(call, self, 1, nearest({scales}))"}
  upsample_nearest2d:
    <<: *up
    when: floating(self) && picks_alike_in_any_layout(self, {scales_w, scales_h})
    rule: resample(call, self, 2, nearest_in_images(call, {scales_w, scales_h}))
  upsample_nearest3d:
    <<: *up
    when: floating(self) && picks_alike_in_any_layout(self, {scales_w, scales_h, scales_d})
    rule: resample(call, self, 3, nearest({scales_w, scales_h, scales_d}))
  _upsample_nearest_exact1d: {<<: *up, rule: "resample(call, self, 1, nearest({scales}, 0.5))"}
  _upsample_nearest_exact2d:
    {<<: *up, rule: "resample(call, self, 2, nearest({scales_w, scales_h}, 0.5))"}
  _upsample_nearest_exact3d:
    {<<: *up, rule: "resample(call, self, 3, nearest({scales_w, scales_h, scales_d}, 0.5))"}
  upsample_linear1d: {<<: *up, rule: "resample(call, self, 1, linear({scales}, align_corners))"}
  upsample_bilinear2d:
    {<<: *up, rule: "resample(call, self, 2, linear({scales_w, scales_h}, align_corners))"}
  upsample_trilinear3d:
    {<<: *up, rule: "resample(call, self, 3, linear({scales_w, scales_h, scales_d}, align_corners))"}
  upsample_bicubic2d:
    {<<: *up, rule: "resample(call, self, 2, cubic({scales_w, scales_h}, align_corners))"}
  upsample_nearest1d_backward: &up_backward
    when: floating(grad_output)
    unused: [output_size, input_size]
    rule: resample_backward(call, grad_output, 1, nearest_by_sizes({scales}))
  upsample_nearest2d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 2, nearest_by_sizes({scales_w, scales_h}))"}
  upsample_nearest3d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 3, nearest_by_sizes({scales_w, scales_h, scales_d}))"}
  _upsample_nearest_exact1d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 1, nearest({scales}, 0.5))"}
  _upsample_nearest_exact2d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 2, nearest({scales_w, scales_h}, 0.5))"}
  _upsample_nearest_exact3d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 3, nearest({scales_w, scales_h, scales_d}, 0.5))"}
  upsample_linear1d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 1, linear({scales}, align_corners))"}
  upsample_bilinear2d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 2, linear({scales_w, scales_h}, align_corners))"}
  upsample_trilinear3d_backward:
    {<<: *up_backward, rule: "resample_backward(call, grad_output, 3, linear({scales_w, scales_h, scales_d}, align_corners))"}
  upsample_bicubic2d_backward:
    {<<: *up_backward, rule: "cubic_backward(call, grad_output, {scales_w, scales_h}, align_corners)"}

resizing:
  # Export and torch.compile trace F.interpolate as this op: see torch_ort/_fx/resampling.py.
  resize:
    schema: (Tensor self, SymInt[] size, str mode, bool align_corners, float? scales_d,
             float? scales_h, float? scales_w, bool is_channels_last) -> Tensor
    shape: resized(self, size, size.size())
    rule: resize(call, self, mode, align_corners, {scales_w, scales_h, scales_d}, is_channels_last)
    onnx: resizing(call, self, mode, align_corners, {scales_w, scales_h, scales_d})

filtering:
  _upsample_bilinear2d_aa: &antialiased
    when: floating(self) || self.scalar_type() == at::kByte
    unused: [output_size]
    rule: resize_by_filter(call, self, triangle({scales_w, scales_h}, align_corners))
    onnx: antialiased_resizing(call, file, self, "linear", align_corners || scales_h || scales_w)
  _upsample_bicubic2d_aa:
    <<: *antialiased
    rule: resize_by_filter(call, self, keys_cubic({scales_w, scales_h}, align_corners))
    onnx: antialiased_resizing(call, file, self, "cubic", align_corners || scales_h || scales_w)
  _upsample_bilinear2d_aa_backward: &antialiased_backward
    when: floating(grad_output)
    unused: [output_size, input_size]
    kernel: [cpu]
    rule: filter_image_backward(call, grad_output, triangle({scales_w, scales_h}, align_corners))
  _upsample_bicubic2d_aa_backward:
    <<: *antialiased_backward
    rule: filter_image_backward(call, grad_output, keys_cubic({scales_w, scales_h}, align_corners))
  _upsample_lanczos2d_aa:
    recent: true
    when: floating(self) && self.element_size() >= 4 && !align_corners
    unused: [output_size]
    kernel: [cpu]
    rule: resize_by_filter(call, self, lanczos({scales_w, scales_h}))
  _upsample_lanczos2d_aa_backward:
    recent: true
    when: floating(grad_output) && grad_output.element_size() >= 4 && !align_corners
    unused: [output_size, input_size]
    rule: filter_image_backward(call, grad_output, lanczos({scales_w, scales_h}))
  _upsample_inter_area2d:
    recent: true
    when: floating(self) && self.element_size() >= 4
    unused: [output_size]
    rule: resize_by_area(call, self, {scales_w, scales_h})

grid_sampling:
  grid_sampler_3d: &grid_sampler
    when: interpolation_mode >= 0 && interpolation_mode <= 2 && padding_mode >= 0 && padding_mode <= 2
    shape: grid_samples(input, grid, 3)
    kernel: [cpu]
    rule: grid_sample(call, input, grid, interpolation_mode, padding_mode, align_corners)
  grid_sampler_2d:
    <<: *grid_sampler
    shape: grid_samples(input, grid, 2)
    onnx: grid_sampling(call, file, input, grid, interpolation_mode, padding_mode, align_corners)
