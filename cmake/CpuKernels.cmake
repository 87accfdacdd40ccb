# The CPU executor's threads and innermost loops.

# PyTorch's threads are OpenMP's, and its parallel_for() is in a header.
find_package(OpenMP REQUIRED COMPONENTS CXX)
set_source_files_properties(runtime/cpu/kernels/workspace.cpp PROPERTIES
  COMPILE_OPTIONS "${OpenMP_CXX_FLAGS}")
# PyTorch's headers have a copy of fmt, but its libraries do not.
set_source_files_properties(runtime/cpu/trace.cpp PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY)
# GCC takes the unused room of a SmallVector for a value that is not set.
file(GLOB call_sources runtime/cpu/calls/*.cpp)
set_source_files_properties(${call_sources} PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)
target_link_options(torch_ort PRIVATE ${OpenMP_CXX_FLAGS})

# The names are PyTorch's. Of an inline function that several of these have, the linker keeps the
# first, so they go from the oldest instruction set to the newest.
set(instruction_sets DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND instruction_sets AVX2 AVX512)
endif()
set(AVX2_flags -mavx2 -mfma -mf16c)
set(AVX512_flags ${AVX2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512)

file(GLOB simd_sources CONFIGURE_DEPENDS runtime/cpu/simd/*.cpp)
set_source_files_properties(runtime/cpu/simd/pairs.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
foreach(set IN LISTS instruction_sets)
  add_library(simd_${set} OBJECT ${simd_sources})
  target_compile_definitions(simd_${set} PRIVATE CPU_CAPABILITY=${set} CPU_CAPABILITY_${set})
  # The loops must be vectorized, and their integers must wrap.
  target_compile_options(simd_${set} PRIVATE ${${set}_flags}
    $<$<NOT:$<BOOL:${TORCH_ORT_SANITIZE}>>:-O3> -fno-math-errno -fno-trapping-math -fwrapv
    -Wno-maybe-uninitialized)
  target_link_libraries(simd_${set} PRIVATE torch::cpu)
  target_link_libraries(torch_ort PRIVATE simd_${set})
  # clang-tidy checks a file once for each command, so it is given only the last.
  set_target_properties(simd_${set} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  set(newest_simd simd_${set})
endforeach()
set_target_properties(${newest_simd} PROPERTIES EXPORT_COMPILE_COMMANDS ON)
