// Attention and its gradient: which of ATen's fused kernels takes a node, and how it is called.

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"
#include "runtime/library/family.h"
#include "runtime/support/library_seed.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;

constexpr int64_t kLongestGridAxis = 65535;
constexpr int64_t kMostFlashFeatures = 192;  // beyond that, some GPUs lack its backward pass
constexpr int64_t kMostCudnnFeatures = 128;

// A kernel draws its dropout in its own way, so this depends only on what a forward and its
// backward node share.
const char* gpu_training_kernel(const Graph& graph, const Node& node) {
  const Shape& query = graph[node.inputs[0]].type.shape;
  const Shape& key = graph[node.inputs[1]].type.shape;
  if (node.type.dtype == DType::Float64 || query[3] % 8 != 0) return nullptr;
  if (max(query[0], query[1]) > kLongestGridAxis) return nullptr;
  if (node.find("scale") != nullptr && node.attribute<double>("scale") <= 0) return nullptr;
  // Flash attention aligns a causal mask with the last query, and PyTorch with the first.
  const bool is_plain = node.attribute<int64_t>("is_masked") == 0 &&
                        (node.attribute<int64_t>("is_causal") == 0 || query[2] == key[2]);
  if (is_plain && is_half(node.type.dtype) && query[3] <= kMostFlashFeatures) return "flash";
  return query[1] == key[1] ? "efficient" : nullptr;
}

// Null if there is none. "any" leaves the choice to PyTorch, where nothing but the output is
// needed.
const char* choose_kernel(const Graph& graph, const Node& node, bool has_extras,
                          Hardware hardware) {
  const bool drops = node.find("dropout") != nullptr;
  if (node.op == Op::Attention && !has_extras && !drops) return "any";
  if (hardware.is_cpu) return drops ? nullptr : "cpu";
  if (hardware.is_gpu_before(80)) return nullptr;
  const char* kernel = gpu_training_kernel(graph, node);
  if (hardware.is_gpu()) return kernel;
  // The CPU's kernel has no dropout. As a stand-in it takes only what a GPU's would, so that the
  // plans are alike.
  return kernel != nullptr && !drops ? "cpu" : nullptr;
}

// cuDNN's kernels are the fastest on recent GPUs, but it takes tens of milliseconds to build one
// for each shape. So a node may have them only if its sizes have not moved. With dropout, that
// question is left to drops_by_cudnn().
bool may_take_cudnn(const Graph& graph, const Node& node, std::string_view kernel,
                    Hardware hardware) {
  const Shape& query = graph[node.inputs[0]].type.shape;
  const Shape& key = graph[node.inputs[1]].type.shape;
  if (!hardware.is_gpu() || !is_half(node.type.dtype)) return false;
  if (kernel != "any" && !(hardware.attends_by_cudnn && hardware.is_sm90_or_sm100() &&
                           query[3] <= kMostCudnnFeatures && query[2] > 1 && key[2] > 1)) {
    return false;
  }
  const auto is_steady = [](const Dim& size) { return steady(size).has_value(); };
  return node.find("dropout") != nullptr ||
         (std::ranges::all_of(query, is_steady) && std::ranges::all_of(key, is_steady));
}

bool is_cudnn_enabled() {
  const at::Context& aten = at::globalContext();
  return aten.userEnabledCuDNNSDP() && !aten.deterministicAlgorithms();
}

// A forward and its backward node must agree, though they may have other plans and settings. So
// this goes by their shape alone: round lengths are few, and the first call's settings decide for
// good.
bool drops_by_cudnn(const at::Tensor& query, const at::Tensor& key) {
  constexpr int64_t kRoundLength = 64;
  if (query.size(2) % kRoundLength != 0 || key.size(2) % kRoundLength != 0) return false;
  static std::mutex mutex;
  static auto* decided = new std::map<std::pair<Ints, Ints>, bool>();
  const std::lock_guard lock(mutex);
  return decided->try_emplace({query.sizes().vec(), key.sizes().vec()}, is_cudnn_enabled())
      .first->second;
}

Dim flops(const Graph& graph, const Node& node) {
  const int64_t products = node.op == Op::Attention ? 2 : 4;
  const Dim whole =
      2 * products * numel(graph[node.inputs[0]].type) * graph[node.inputs[1]].type.shape[2];
  return node.attribute<int64_t>("is_causal") != 0 ? whole / 2 : whole;
}

// ATen's attention takes no generator, so the GPU's own is lent another state for one call.
class LentGenerator {
 public:
  LentGenerator(c10::Device device, std::pair<int64_t, int64_t> draw)
      : generator_(at::globalContext().defaultGenerator(device)) {
    const std::lock_guard lock(generator_.mutex());
    seed_ = generator_.current_seed();
    offset_ = generator_.get_offset();
    generator_.set_current_seed(library_seed(draw.first, draw.second));
  }

  LentGenerator(const LentGenerator&) = delete;
  LentGenerator& operator=(const LentGenerator&) = delete;

  ~LentGenerator() {
    const std::lock_guard lock(generator_.mutex());
    generator_.set_current_seed(seed_);
    generator_.set_offset(offset_);
  }

 private:
  at::Generator generator_;
  uint64_t seed_ = 0;
  uint64_t offset_ = 0;
};

class AttentionCall {
 public:
  AttentionCall(const Node& node, Tensors operands)
      : kernel_(node.attribute<std::string>("kernel")),
        causal_(node.attribute<int64_t>("is_causal") != 0),
        query_(with_aligned_rows(operands[0])),
        key_(with_aligned_rows(operands[1])),
        value_(with_aligned_rows(operands[2])),
        rest_(operands.begin() + 3, operands.end()) {
    if (node.find("scale") != nullptr) scale_ = node.attribute<double>("scale");
    if (node.find("dropout") != nullptr) dropout_ = node.attribute<double>("dropout");
    if (node.attribute<int64_t>("is_masked") != 0) take_mask();
    const bool may_take_cudnn = node.attribute<int64_t>("may_take_cudnn") != 0;
    if (kernel_ == "any") {
      if (!may_take_cudnn && query_.is_cuda()) avoid_cudnn();
    } else if (may_take_cudnn &&
               (dropout_ == 0 ? is_cudnn_enabled() : drops_by_cudnn(query_, key_))) {
      kernel_ = "cudnn";
    }
  }

  Tensors forward() const {
    if (kernel_ == "any") {
      return {at::scaled_dot_product_attention(query_, key_, value_, mask_, 0, causal_, scale_,
                                               /*enable_gqa=*/query_.size(1) != key_.size(1))};
    }
    if (kernel_ == "cpu") {
      const auto [output, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
          query_, key_, value_, 0, causal_, mask_, scale_);
      return {output, logsumexp};
    }
    if (kernel_ == "flash") {
      const auto results = at::_scaled_dot_product_flash_attention(
          query_, key_, value_, dropout_, causal_, /*return_debug_mask=*/false, scale_);
      const at::Tensor draw = std::get<6>(results).view(at::kLong);
      return {std::get<0>(results), std::get<1>(results), draw[0], draw[1]};
    }
    if (kernel_ == "cudnn") {
      const auto results = at::_scaled_dot_product_cudnn_attention(
          query_, key_, value_, mask_, /*compute_log_sumexp=*/true, dropout_, causal_,
          /*return_debug_mask=*/false, scale_);
      return {std::get<0>(results), std::get<1>(results).flatten(2), std::get<6>(results),
              std::get<7>(results)};
    }
    const auto [output, logsumexp, seed, offset] = at::_scaled_dot_product_efficient_attention(
        query_, key_, value_, mask_, /*compute_log_sumexp=*/true, dropout_, causal_, scale_);
    Tensors results{output, logsumexp.narrow(2, 0, query_.size(2))};
    if (rest_.empty()) return results;
    // These are on the host, and a copy from there would wait for the GPU.
    for (const at::Tensor& word : {seed, offset}) {
      results.push_back(rest_[0].new_full({}, word.item()));
    }
    return results;
  }

  Tensors backward(bool is_capturing) const {
    const at::Tensor grad = with_aligned_rows(rest_.end()[-3]);
    const at::Tensor output = with_aligned_rows(rest_.end()[-2]);
    const at::Tensor& logsumexp = rest_.back();
    if (kernel_ == "cpu") {
      const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
          grad, query_, key_, value_, output, logsumexp, 0, causal_, mask_, scale_);
      return {query, key, value};
    }
    at::Tensor draw =
        dropout_ == 0 ? grad.new_empty({2}, at::kLong) : at::stack({rest_[0], rest_[1]});
    if (kernel_ == "flash") {
      const auto [query, key, value] = at::_scaled_dot_product_flash_attention_backward(
          grad, query_, key_, value_, output,
          with_aligned_rows(logsumexp.flatten()).view_as(logsumexp), {}, {}, query_.size(2),
          key_.size(2), dropout_, causal_, draw.view(at::kUInt64), draw.view(at::kUInt64)[1],
          scale_);
      return {query, key, value};
    }
    if (kernel_ == "cudnn") {
      at::globalContext().alertNotDeterministic(
          "the gradient of attention with dropout, at a shape that has run without that setting,");
      // ATen finds the kernel that it built for an earlier call by the query's strides, and not by
      // those of these two.
      const auto as_query = [&](const at::Tensor& x) {
        const at::Tensor like = at::empty_like(query_);
        return x.strides() == like.strides() ? x : like.copy_(x);
      };
      const auto [query, key, value] = at::_scaled_dot_product_cudnn_attention_backward(
          as_query(grad), query_, key_, value_, as_query(output),
          logsumexp.contiguous().unsqueeze(3), draw[0], draw[1].clone(),
          mask_.value_or(at::Tensor()), {}, {}, query_.size(2), key_.size(2), dropout_, causal_,
          scale_);
      return {query, key, value};
    }
    // This kernel reads its seed on the host, except in a capture. It wants its output laid out by
    // position, and its logsumexp padded with infinity.
    if (dropout_ != 0 && !is_capturing) draw = draw.cpu();
    const at::Tensor padded =
        at::constant_pad_nd(logsumexp.contiguous(), {0, -logsumexp.size(2) & 31}, graph::kInfinity);
    const auto [query, key, value, unused] = at::_scaled_dot_product_efficient_attention_backward(
        grad, query_, key_, value_, mask_.value_or(at::Tensor()),
        output.transpose(1, 2).contiguous().transpose(1, 2), padded, draw[0], draw[1], dropout_,
        {true, true, true, false}, causal_, scale_);
    return {query, key, value};
  }

 private:
  // Only the rows that differ are copied, if any must be.
  void take_mask() {
    at::Tensor rows =
        rest_.front().expand({query_.size(0), query_.size(1), query_.size(2), key_.size(2)});
    const at::DimVector sizes(rows.sizes());
    for (const int64_t axis : {0, 1, 2}) {
      if (rows.stride(axis) == 0) rows = rows.narrow(axis, 0, 1);
    }
    mask_ = with_aligned_rows(rows).expand(sizes);
    rest_.erase(rest_.begin());
  }

  // Names another kernel, if PyTorch would take cuDNN's.
  void avoid_cudnn() {
    const int64_t repeats = query_.size(1) / key_.size(1);
    const int64_t choice = at::_fused_sdp_choice(query_, key_, value_, mask_, 0, causal_, scale_,
                                                 /*enable_gqa=*/repeats != 1);
    if (choice != static_cast<int64_t>(at::SDPBackend::cudnn_attention) ||
        scale_.value_or(1) <= 0 || std::max(query_.size(0), query_.size(1)) > kLongestGridAxis) {
      return;
    }
    const bool is_plain = !mask_ && (!causal_ || query_.size(2) == key_.size(2));
    kernel_ = is_plain ? "flash" : "efficient";
    if (is_plain || repeats == 1) return;
    for (at::Tensor* x : {&key_, &value_}) {
      *x = x->unsqueeze(2).expand({-1, -1, repeats, -1, -1}).flatten(1, 2);
    }
  }

  std::string kernel_;
  bool causal_;
  std::optional<double> scale_;
  double dropout_ = 0;
  at::Tensor query_;
  at::Tensor key_;
  at::Tensor value_;
  std::optional<at::Tensor> mask_;
  Tensors rest_;  // the operands after those
};

Tensors run(Call& call) {
  std::optional<LentGenerator> lent;
  if (call.draw) lent.emplace(call.operands[0].device(), *call.draw);
  const AttentionCall attention(call.node, std::move(call.operands));
  return call.node.op == Op::Attention ? attention.forward()
                                       : attention.backward(call.is_capturing);
}

}  // namespace

Family attention(Hardware hardware) {
  const auto accept = [hardware](const Graph& graph, const Node& node, bool has_extras) {
    const char* kernel = choose_kernel(graph, node, has_extras, hardware);
    if (kernel == nullptr) return std::optional<Attributes>();
    return std::optional(
        Attributes{{"kernel", std::string(kernel)},
                   {"may_take_cudnn", int64_t{may_take_cudnn(graph, node, kernel, hardware)}}});
  };
  const auto entry = [&](Op op) {
    return Entry{{op, Layout::AsFirstOperand, /*allocates_result=*/true, flops, accept}, run};
  };
  return {entry(Op::Attention), entry(Op::AttentionGrad)};
}

}  // namespace torch_ort::runtime::library
