#include "runtime/aten/math_settings.h"

#include <ATen/Context.h>

#include <array>

namespace torch_ort::runtime {
namespace {

using at::Context;
using Backend = at::Float32Backend;
using Precision = at::Float32Precision;

// Its values are from 0 to 3.
struct Setting {
  int (*get)(const Context&);
  void (*set)(Context&, int);
  // If they are not what `get` gives: the value to note for an op, and the one to put back.
  int (*for_op)(const Context&) = get;
  int (*stored)(Context&) = nullptr;
};

template <auto kGet, auto kSet>
constexpr Setting kFlag{[](const Context& aten) -> int { return (aten.*kGet)(); },
                        [](Context& aten, int on) { (aten.*kSet)(on != 0); }};

template <auto kGet, auto kSet>
constexpr Setting kReduction{[](const Context& aten) { return static_cast<int>((aten.*kGet)()); },
                             [](Context& aten, int option) {
                               (aten.*kSet)(/*reduced=*/option == 0, /*split=*/option != 2);
                             }};

template <Backend kBackend, at::Float32Op kOp>
int precision(const Context& aten) {
  const Precision chosen = aten.float32Precision(kBackend, kOp);
  const bool is_barred = kBackend == Backend::CUDA && kOp == at::Float32Op::MATMUL &&
                         at::NoTF32Guard::should_disable_tf32();
  return static_cast<int>(chosen == Precision::NONE || is_barred ? Precision::IEEE : chosen);
}

// An op's precision may be unset, and then follows the backend's or else the general one. It must
// go on doing so, but PyTorch tells whether it is set only while those two are not.
template <Backend kBackend, at::Float32Op kOp>
int stored_precision(Context& aten) {
  const auto exchange = [&](Backend backend, Precision next) {
    const Precision previous = aten.float32Precision(backend, at::Float32Op::ALL);
    aten.setFloat32Precision(backend, at::Float32Op::ALL, next);
    return previous;
  };
  const Precision general = exchange(Backend::GENERIC, Precision::NONE);
  const Precision of_backend = exchange(kBackend, Precision::NONE);
  const Precision own = aten.float32Precision(kBackend, kOp);
  exchange(kBackend, of_backend);
  exchange(Backend::GENERIC, general);
  return static_cast<int>(own);
}

template <Backend kBackend, at::Float32Op kOp>
constexpr Setting kPrecision{.get = precision<kBackend, kOp>,
                             .set =
                                 [](Context& aten, int value) {
                                   aten.setFloat32Precision(kBackend, kOp,
                                                            static_cast<Precision>(value));
                                 },
                             .stored = stored_precision<kBackend, kOp>};

constexpr Setting kDeterminism{
    [](const Context& aten) {
      return int{aten.deterministicAlgorithms()} | int{aten.deterministicAlgorithmsWarnOnly()} << 1;
    },
    [](Context& aten, int bits) { aten.setDeterministicAlgorithms((bits & 1) != 0, bits > 1); }};

// An op that was accepted must not fail later for want of a kernel, so the plain one is allowed.
constexpr Setting kPlainAttention{
    .get = [](const Context& aten) -> int { return aten.userEnabledMathSDP(); },
    .set = [](Context& aten, int on) { aten.setSDPUseMath(on != 0); },
    .for_op = [](const Context& /*aten*/) { return 1; }};

constexpr std::array kSettings{
    kDeterminism,
    kPrecision<Backend::MKLDNN, at::Float32Op::MATMUL>,
    kPrecision<Backend::MKLDNN, at::Float32Op::CONV>,
    kPrecision<Backend::CUDA, at::Float32Op::MATMUL>,
    kPrecision<Backend::CUDA, at::Float32Op::CONV>,
    kPrecision<Backend::CUDA, at::Float32Op::RNN>,
    kFlag<&Context::userEnabledCuDNN, &Context::setUserEnabledCuDNN>,
    kFlag<&Context::deterministicCuDNN, &Context::setDeterministicCuDNN>,
    kFlag<&Context::benchmarkCuDNN, &Context::setBenchmarkCuDNN>,
    kReduction<&Context::allowFP16ReductionCuBLAS, &Context::setAllowFP16ReductionCuBLAS>,
    kReduction<&Context::allowBF16ReductionCuBLAS, &Context::setAllowBF16ReductionCuBLAS>,
    kFlag<&Context::allowFP16AccumulationCuBLAS, &Context::setAllowFP16AccumulationCuBLAS>,
    kFlag<&Context::userEnabledFlashSDP, &Context::setSDPUseFlash>,
    kFlag<&Context::userEnabledMemEfficientSDP, &Context::setSDPUseMemEfficient>,
    kFlag<&Context::userEnabledCuDNNSDP, &Context::setSDPUseCuDNN>,
    kPlainAttention,
};

// Two bits for each. No precision is 0, so neither is the whole, which would mean kSettingsAtRun.
static_assert(2 * kSettings.size() <= 8 * sizeof(MathSettings));

int value_in(MathSettings settings, size_t index) {
  return static_cast<int>(static_cast<uint32_t>(settings) >> 2 * index & 3);
}

std::shared_mutex& mutex() {
  static std::shared_mutex instance;
  return instance;
}

}  // namespace

MathSettings current_math_settings() {
  const std::shared_lock lock(mutex());
  const Context& aten = at::globalContext();
  uint32_t bits = 0;
  for (size_t i = 0; i < kSettings.size(); ++i) bits |= kSettings[i].for_op(aten) << 2 * i;
  return MathSettings{bits};
}

bool is_deterministic(MathSettings settings) { return (value_in(settings, 0) & 1) != 0; }

bool allows_bfloat16(MathSettings settings, bool is_convolution) {
  const size_t index = is_convolution ? 2 : 1;
  const int value = settings == graph::kSettingsAtRun ? kSettings[index].get(at::globalContext())
                                                      : value_in(settings, index);
  return value == static_cast<int>(Precision::BF16);
}

MathSettingsGuard::MathSettingsGuard(MathSettings wanted) : unchanged_(mutex()) {
  if (wanted == graph::kSettingsAtRun) return;
  Context& aten = at::globalContext();
  for (size_t i = 0; i < kSettings.size(); ++i) {
    const Setting& setting = kSettings[i];
    if (setting.get(aten) == value_in(wanted, i)) continue;
    if (!changed_) {
      unchanged_.unlock();
      changed_ = std::unique_lock(mutex());
    }
    before_.emplace_back(i, setting.stored != nullptr ? setting.stored(aten) : setting.get(aten));
    setting.set(aten, value_in(wanted, i));
  }
}

MathSettingsGuard::~MathSettingsGuard() {
  for (const auto& [index, value] : before_) kSettings[index].set(at::globalContext(), value);
}

}  // namespace torch_ort::runtime
