#include "backend/engine/settings.h"

#include <c10/util/Exception.h>
#include <c10/util/env.h>

#include <cstdlib>

namespace torch_ort::backend {
namespace {

std::string text(const char* name) { return c10::utils::get_env(name).value_or(""); }

bool flag(const char* name) {
  const std::string value = text(name);
  TORCH_CHECK_VALUE(value.empty() || value == "0" || value == "1", name,
                    " must be 0 or 1, but it is '", value, "'");
  return value == "1";
}

std::filesystem::path cache_dir() {
  if (const auto chosen = text("TORCH_ORT_CACHE_DIR"); !chosen.empty()) {
    return std::filesystem::absolute(chosen);
  }
  const std::string user_cache = text("XDG_CACHE_HOME");
  return std::filesystem::path(user_cache.empty() ? text("HOME") + "/.cache" : user_cache) /
         "torch_ort";
}

}  // namespace

const Settings& settings() {
  static const Settings instance{text("TORCH_ORT_EXECUTOR"),
                                 cache_dir(),
                                 text("TORCH_ORT_PROFILE_DIR"),
                                 flag("TORCH_ORT_STRICT"),
                                 flag("TORCH_ORT_SYNC"),
                                 flag("TORCH_ORT_CHECK"),
                                 flag("TORCH_ORT_CHECK_PLANS"),
                                 flag("TORCH_ORT_NO_CAPTURE"),
                                 std::strtol(text("LOCAL_WORLD_SIZE").c_str(), nullptr, 10)};
  return instance;
}

}  // namespace torch_ort::backend
