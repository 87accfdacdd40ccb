# Most of the time that a file takes to compile goes to the same few headers of other projects.

set(standard_headers <algorithm> <array> <atomic> <filesystem> <functional> <map> <memory> <mutex>
  <numeric> <optional> <set> <span> <string> <unordered_map> <variant> <vector>)
target_precompile_headers(torch_ort_core PRIVATE ${standard_headers} <fmt/format.h>)
target_precompile_headers(torch_ort PRIVATE ${standard_headers} <ATen/Context.h>
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/custom_class.h> <torch/library.h>)

# These are compiled with macros of their own.
set_source_files_properties(runtime/cpu/kernels/workspace.cpp runtime/cpu/trace.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON)
