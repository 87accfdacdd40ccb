#include "backend/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "backend/device/device.h"
#include "backend/lazy/capture.h"

namespace torch_ort::backend {
namespace {

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(c10::DeviceIndex index)
      : c10::GeneratorImpl({kOrt, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kOrt; }

  void set_current_seed(uint64_t seed) override { restart({seed, 0}); }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { restart({state_.seed, offset}); }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "the state of an ort generator has ",
                sizeof(state_), " bytes, but this one has ", state.numel());
    Draw next{};
    std::memcpy(&next, state.data(), sizeof(next));
    restart(next);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({int64_t{sizeof(state_)}}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &state_, sizeof(state_));
    return state.getIntrusivePtr();
  }

  Draw next() {
    const std::lock_guard lock(mutex_);
    return {state_.seed, state_.offset++};
  }

  void give_back(Draw draw) {
    const std::lock_guard lock(mutex_);
    if (state_.seed == draw.seed && state_.offset == draw.offset + 1) state_ = draw;
  }

 private:
  void restart(Draw next) {
    // Checkpointing does this in a backward pass, to repeat the draws of the forward one.
    const Capture* capture = Capture::of_this_thread();
    if (capture != nullptr && capture->runs_ops()) Capture::refuse("a generator's state was set");
    state_ = next;
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new GeneratorImpl(device().index());
    copy->state_ = state_;
    return copy;
  }

  Draw state_{c10::default_rng_seed_val, 0};
};

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index == -1) return current_device();
  check_device_index(index);
  return index;
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<GeneratorImpl>(resolve(index));
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* defaults = [] {
    auto* generators = new std::vector<at::Generator>();
    for (c10::DeviceIndex i = 0; i < kMaxDevices; ++i) {
      generators->push_back(new_generator(i));
      generators->back().seed();
    }
    return generators;
  }();
  return (*defaults)[resolve(index)];
}

Draw next_draw(const std::optional<at::Generator>& generator, c10::DeviceIndex index) {
  const at::Generator& chosen =
      generator && generator->defined() ? *generator : default_generator(index);
  const Draw draw = at::check_generator<GeneratorImpl>(chosen)->next();
  if (Capture* capture = Capture::of_this_thread()) capture->note_draw(chosen, draw);
  return draw;
}

void give_back(const at::Generator& generator, Draw draw) {
  generator.get<GeneratorImpl>()->give_back(draw);
}

Draw next_draw(c10::Device device) {
  if (device.is_privateuseone()) return next_draw(std::nullopt, device.index());
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  if (device.is_cpu()) return {generator.get<at::CPUGeneratorImpl>()->random64(), 0};
  // CUDA's offsets go in fours. Another key keeps these numbers apart from those of its own
  // kernels.
  const Draw draw{~generator.current_seed(), generator.get_offset()};
  generator.set_offset(draw.offset + 4);
  return draw;
}

}  // namespace torch_ort::backend
