#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/engine/executable.h"
#include "backend/engine/explanation.h"
#include "runtime/support/lru_cache.h"
#include "runtime/weight_watch.h"

namespace torch_ort::backend {

// Finds or makes the executable for a call. A front end describes the call by its structure, which
// must repeat exactly, and its integers: the sizes, strides and offsets.
//
// A structure's first plan is for just its integers. When it comes with others, a sibling is
// planned in which those that moved are symbols, and from then on new integers are only bound to a
// plan. A structure whose weights stay the same gets a twin, whose plans have them frozen. It is
// not thread-safe.
class PlanCache {
 public:
  using Lower = std::function<Lowered(std::span<const graph::Dim> integers)>;
  using StampOf = runtime::StampOf;

  explicit PlanCache(Engine& engine);

  std::shared_ptr<const Executable> get(const graph::Ints& structure, const graph::Ints& integers,
                                        const Lower& lower, const StampOf& stamp_of,
                                        explanation::Preparation& work);

 private:
  struct Sibling {
    std::shared_ptr<const Source> source;
    std::unique_ptr<runtime::GeneralProgram> program;
    size_t bytes = 0;
    int64_t last_used = 0;
  };

  struct Family {
    int64_t id = 0;
    bool is_deterministic = false;
    std::vector<graph::Ints> samples;  // the integers that needed a plan, the latest first
    std::vector<std::shared_ptr<Sibling>> siblings;  // the oldest, and so most special, first
    runtime::WeightWatch watch;
    graph::Ints steady;  // in a twin, the slots of the inputs that it freezes
  };

  struct Request {
    const graph::Ints& integers;
    const Lower& lower;
    const StampOf& stamp_of;
    explanation::Preparation& work;
  };

  struct Binding {
    std::shared_ptr<const Executable> executable;
    std::weak_ptr<Sibling> sibling;
  };

  std::shared_ptr<Family> family_of(const graph::Ints& structure);
  void store(const graph::Ints& structure, const std::shared_ptr<Family>& family);
  std::unique_ptr<Executable> plan_exactly(Lowered lowered) const;
  std::shared_ptr<const Executable> get_exact(const Family& family, const Request& request);
  std::shared_ptr<const Executable> get_general(const graph::Ints& structure,
                                                const std::shared_ptr<Family>& family,
                                                const Request& request);
  std::unique_ptr<runtime::GeneralProgram> plan(Family& family, const Source& source,
                                                const StampOf& stamp_of) const;
  std::shared_ptr<Sibling> add_sibling(Family& family, const Request& request) const;
  Binding bind(const graph::Ints& structure, const std::shared_ptr<Family>& family,
               const Request& request);

  Engine& engine_;
  bool tracks_sizes_;
  int64_t clock_ = 0;
  runtime::WordsCache<std::shared_ptr<Family>> families_;
  // The keys of these are the integers, and then the family's id.
  runtime::WordsCache<Binding> bindings_;
  runtime::WordsCache<std::shared_ptr<const Executable>> exact_;  // where sizes are not tracked
};

// Whether a size or a stride is one that belongs in the structure, since plans differ for it.
constexpr bool is_structural(int64_t integer) { return integer >= -1 && integer <= 1; }
// What stands in the structure for any other.
inline constexpr int64_t kInteger = 2;

}  // namespace torch_ort::backend
