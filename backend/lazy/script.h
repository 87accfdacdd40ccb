#pragma once

// A script is the ops that one thread recorded during a call, with a numbered place in the stead of
// each storage. To play it is to give each place a storage, and to append the ops to the tape.

#include <ATen/core/Generator.h>

#include <bitset>
#include <optional>
#include <vector>

#include "backend/engine/op_sites.h"
#include "backend/lazy/call_facts.h"
#include "backend/lazy/recipe.h"

namespace torch_ort::backend {

class Tape;

// A set of the differentiable results of a call.
using ResultSet = std::bitset<256>;

struct Place {
  enum class Kind : uint8_t {
    Made,      // by the call
    Outside,   // an argument's storage, a weight's or any other that is older than the call
    Constant,  // uploaded by the call
  };

  Kind kind;
  c10::DeviceIndex device;
  size_t bytes;
  const void* address;  // of the storage that was captured
  // The range of bytes that the script's tensors lie in, and the size of their largest element.
  int64_t first = INT64_MAX;
  int64_t end = 0;
  int64_t alignment = 1;
  bool is_written = false;
  c10::Storage constant;
  ResultSet sources;  // in a backward pass, the results whose gradients it is computed from
};

// A tensor of a script.
struct PlacedView {
  uint32_t place;
  View view;

  bool operator==(const PlacedView&) const = default;
};

struct Script {
  struct Step {
    StoredOp op;
    CallFacts facts;
    Tape* tape;
    uint32_t draw;                    // if the op is random: its index among the call's draws
    std::optional<OpSite> site;       // if a profile was on
    ResultSet sources;                // it is skipped if there are some, and none has a gradient
    std::vector<uint32_t> last_uses;  // the places that nothing needs afterwards
  };

  // The call read a tensor and may have branched on it, so a replay must get the same answer.
  struct Read {
    size_t steps_before;
    PlacedView tensor;
    std::string answer;
  };

  std::vector<Step> steps;
  std::vector<Read> reads;
};

// A place whose contents are still a recipe when the call returns.
struct PlacedRecipe {
  uint32_t place;
  std::vector<Recipe::Step> steps;
  std::vector<PlacedView> operands;  // the first arguments of the first step
};

}  // namespace torch_ort::backend
