#pragma once

#include <dlfcn.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace torch_ort::runtime {

class SharedLibrary {
 public:
  // If the library cannot be loaded, the error starts with `problem`.
  SharedLibrary(const std::string& path, const std::string& problem)
      : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL), dlclose) {
    if (!handle_) throw std::runtime_error(problem + ": " + dlerror());
  }

  template <class Signature>
  Signature* function(const char* name) const {
    void* address = dlsym(handle_.get(), name);
    if (address == nullptr) throw std::runtime_error(dlerror());
    return reinterpret_cast<Signature*>(address);
  }

 private:
  std::unique_ptr<void, int (*)(void*)> handle_;
};

}  // namespace torch_ort::runtime
