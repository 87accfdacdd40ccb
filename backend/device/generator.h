#pragma once

#include <ATen/core/Generator.h>

#include <optional>

#include "backend/lazy/trace.h"

namespace torch_ort::backend {

// An index of -1 means the current device.
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Takes the next draw from `generator`, or from the device's default one.
Draw next_draw(const std::optional<at::Generator>& generator, c10::DeviceIndex index);

// Undoes the taking of a draw, unless another has been taken since.
void give_back(const at::Generator& generator, Draw draw);

// Takes the next draw from the default generator of a cpu, cuda or ort device.
Draw next_draw(c10::Device device);

}  // namespace torch_ort::backend
