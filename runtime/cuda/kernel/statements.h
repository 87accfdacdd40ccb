#pragma once

// Prints a body's statements and stores. source.cpp puts the loops around them.

#include <fmt/format.h>

#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/cuda/kernel/code.h"

namespace torch_ort::runtime::cuda {

class StatementPrinter {
 protected:
  struct Block {
    template <class... Arguments>
    void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
      text += indent + fmt::format(format, std::forward<Arguments>(arguments)...) + "\n";
    }

    std::string indent;
    std::string text;
  };

  StatementPrinter(const plan::Body& body, plan::BufferId status);

  static std::string name(int statement) { return fmt::format("v{}", statement); }
  // A size as one of the kernel's parameters.
  std::string size(const graph::Dim& number);
  void print_coordinates(Block& block, std::string flat, const std::vector<size_t>& axes);
  bool is_in_loop(int statement) const {
    return (body_.statements[statement].varies & reduced_mask_) != 0;
  }
  bool is_per_lane(int statement) const {
    return (body_.statements[statement].varies & inner_mask_) != 0;
  }

  // Prints a statement, and those that it needs, in the outermost block that it can stand in.
  void require(int id);
  void print_store(const plan::Store& store, Block& block, std::string condition);
  // Returns what has been printed for one vector of elements, and starts afresh.
  std::string take_vector();
  void leave_loops();

  // For a row that stays in registers: prints its vector loads, whichever pass they are for.
  void preload_vectors();
  // For the same: keeps the lanes' values that a pass after this one needs.
  void hold_values(int pass);

  const plan::Body& body_;
  const Schedule schedule_;
  std::map<int, std::string> formulas_;
  std::string fields_;
  std::vector<Word> words_;
  Block row_{"  "};
  Block vector_{"    "};
  Block lane_{"      "};

 private:
  std::string field(std::string_view type, const Word& word);
  std::string terms(const plan::Position& position, bool of_vector);
  std::string address(plan::BufferId buffer, graph::DType dtype, const plan::Position& position);
  std::string make_formula(const plan::Statement& statement);

  plan::BufferId status_;
  uint64_t reduced_mask_ = 0;
  uint64_t inner_mask_ = 0;
  std::vector<bool> printed_;
  std::map<int, std::string> in_registers_;  // where a lane finds each such value
  size_t stores_ = 0;
  Block vector_stores_{"    "};
};

}  // namespace torch_ort::runtime::cuda
