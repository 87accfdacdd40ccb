#pragma once

#include <c10/core/Storage.h>

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "runtime/executor.h"

namespace torch_ort::runtime::run {

// The prepared weights (plan/freezing.h) of an executor. Plans that prepare the same weight in the
// same way share one copy. Only forget() is thread-safe.
class FrozenWeights {
 public:
  struct Copy;

  // How one plan gets one weight.
  struct Recipe {
    std::string text;            // is equal for equal preparations
    std::vector<size_t> inputs;  // of the plan
    std::function<c10::Storage(std::span<void* const> inputs)> prepare;
    std::weak_ptr<Copy> latest;
  };

  // The weight for this run. It is prepared now, unless its inputs have the stamps
  // and the addresses that they had before.
  c10::Storage get(Recipe& recipe, const Bindings& bindings);

  // How many bytes a plan may take, if its inputs have these stamps.
  int64_t room_for(std::span<const uint64_t> stamps) const;
  // Counts a run of any plan, whose inputs have these stamps, and frees the copies of weights that
  // none has read for long. So a prompt's copies outlast a long reply, which reads the originals.
  void count_run(std::span<const uint64_t> stamps);
  void clear() { copies_.clear(); }
  // Frees every executor's copies that were made from the input with this stamp, which is gone.
  static void forget(uint64_t stamp);

 private:
  using Key = std::pair<graph::Ints, std::string>;  // each input's stamp and address, and the text

  std::map<Key, std::shared_ptr<Copy>> copies_;
  int64_t runs_ = 0;
  bool has_idle_copies_ = false;
};

}  // namespace torch_ort::runtime::run
