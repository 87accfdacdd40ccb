#pragma once

#include <filesystem>
#include <string>

namespace torch_ort::backend {

// The TORCH_ORT_* environment variables, read once.
struct Settings {
  std::string executor;  // empty for the default
  std::filesystem::path cache_dir;
  std::filesystem::path profile_dir;  // empty for none
  bool strict = false;
  bool sync = false;
  bool check = false;
  bool check_plans = false;
  bool no_capture = false;
};

const Settings& settings();

}  // namespace torch_ort::backend
