#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace torch_ort::backend {

// The environment variables, read once.
struct Settings {
  std::string executor;  // empty for the default
  std::filesystem::path cache_dir;
  std::filesystem::path profile_dir;  // empty for none
  bool strict = false;
  bool sync = false;
  bool check = false;
  bool check_plans = false;
  bool no_capture = false;
  int64_t local_ranks = 0;  // that torchrun has started on this machine
};

const Settings& settings();

}  // namespace torch_ort::backend
