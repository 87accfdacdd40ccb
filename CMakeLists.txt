cmake_minimum_required(VERSION 3.25)
project(torch_ort LANGUAGES CXX)

option(TORCH_ORT_TESTS "Build the GoogleTest programs, and the clang-tidy target" OFF)
option(TORCH_ORT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this, ccache keeps nothing that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE}")
endif()

include(cmake/Dependencies.cmake)

# A checkout keeps its libraries where the installed package has them.
if(SKBUILD OR TORCH_ORT_SANITIZE)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
else()
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/torch_ort/lib")
endif()
set(generated "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}/onnx")
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-array-bounds)
add_link_options(LINKER:--no-undefined)
# Recording an op is many small calls, which can then be inlined, or at least be direct.
add_compile_options(-fno-semantic-interposition)
add_link_options(LINKER:-Bsymbolic-functions)
if(TORCH_ORT_SANITIZE)
  # PyTorch's classes hide the type information that the vptr check would need.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O0 -g1)
  add_link_options(${sanitizers})
endif()

add_custom_command(
  OUTPUT "${generated}/onnx/onnx-ml.pb.cc" "${generated}/onnx/onnx-ml.pb.h"
  COMMAND protobuf::protoc --cpp_out "${generated}/onnx" -I "${ONNX_ROOT}" onnx-ml.proto
  DEPENDS "${ONNX_ROOT}/onnx-ml.proto")

file(GLOB generator_sources CONFIGURE_DEPENDS codegen/*.py codegen/ops.yaml)
file(GLOB rule_sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/aten_ops/rules"
  aten_ops/rules/*.h)
list(TRANSFORM rule_sources REPLACE "(.*)\\.h" "${generated}/\\1_rules.cpp")
list(APPEND rule_sources "${generated}/onnx_forms.cpp")
add_custom_command(
  OUTPUT "${generated}/codegen.stamp"
  BYPRODUCTS "${generated}/kernels.cpp" ${rule_sources}
  COMMAND "${Python_EXECUTABLE}" -B -m codegen "${generated}"
  COMMAND "${CMAKE_COMMAND}" -E touch "${generated}/codegen.stamp"
  DEPENDS ${generator_sources}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Generating kernels from the op table")

# The source that generated kernels are compiled with, as C++ strings.
file(READ runtime/cuda/device/prelude.cuh PRELUDE)
file(READ runtime/cuda/device/attention.cuh ATTENTION)
file(READ runtime/cuda/device/host_shim.h HOST_SHIM)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  runtime/cuda/device/prelude.cuh runtime/cuda/device/attention.cuh runtime/cuda/device/host_shim.h)
configure_file(cmake/device_sources.h.in "${generated}/device_sources.h" @ONLY)

# Everything that needs no PyTorch. Its include path must not have PyTorch's, where old protobuf
# headers would hide the system's.
file(GLOB core_sources CONFIGURE_DEPENDS
  runtime/graph/*.cpp runtime/ort/*.cpp runtime/plan/*.cpp runtime/cuda/kernel/*.cpp
  runtime/cuda/device/*.cpp runtime/checkpoint/*.cpp runtime/export/*.cpp
  aten_ops/onnx_forms/*.cpp)
if(ONNXRUNTIME_INCLUDE_DIR)
  list(FILTER core_sources EXCLUDE REGEX "/ort/absent\\.cpp$")
else()
  list(FILTER core_sources EXCLUDE REGEX "/ort/(api|environment|executor|providers|session)\\.cpp$")
endif()
add_library(torch_ort_core STATIC
  ${core_sources} aten_ops/rule.cpp ${rule_sources} "${generated}/onnx/onnx-ml.pb.cc"
  "${generated}/codegen.stamp")
target_include_directories(torch_ort_core SYSTEM PRIVATE
  "${generated}/onnx" "$<$<BOOL:${ONNXRUNTIME_INCLUDE_DIR}>:${ONNXRUNTIME_INCLUDE_DIR}>")
target_link_libraries(torch_ort_core PRIVATE
  fmt::fmt-header-only protobuf::libprotobuf-lite ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB backend_sources CONFIGURE_DEPENDS aten_ops/*.cpp backend/*.cpp backend/*/*.cpp
  runtime/aten/*.cpp runtime/library/*.cpp runtime/run/*.cpp runtime/cuda/*.cpp runtime/cpu/*.cpp
  runtime/cpu/calls/*.cpp runtime/cpu/kernels/*.cpp runtime/cpu/tiles/*.cpp)
list(FILTER backend_sources EXCLUDE REGEX "/(rule|gpu_driver)\\.cpp$")
add_library(torch_ort SHARED ${backend_sources} "${generated}/kernels.cpp")
target_link_libraries(torch_ort PUBLIC torch::cpu PRIVATE torch_ort_core)
install(TARGETS torch_ort DESTINATION torch_ort/lib)
include(cmake/CpuKernels.cmake)
include(cmake/PrecompiledHeaders.cmake)

# The code that only a GPU can run is a library of its own, which is loaded on demand.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND AND EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
  add_library(torch_ort_gpu MODULE runtime/cuda/gpu_driver.cpp)
  target_link_libraries(torch_ort_gpu PRIVATE
    torch::cpu "${TORCH_ROOT}/lib/libtorch_cuda.so" "${TORCH_ROOT}/lib/libc10_cuda.so" CUDA::cudart)
  install(TARGETS torch_ort_gpu DESTINATION torch_ort/lib)
else()
  message(STATUS "Building without the 'cuda' executor: it needs the CUDA Toolkit and a CUDA PyTorch")
endif()

file(CONFIGURE OUTPUT "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/torch_version.txt" CONTENT "${TORCH_VERSION}")

# The CMake package, for libtorch programs.
set(lib "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
configure_file(cmake/torch_ortConfig.cmake.in "${lib}/cmake/torch_ort/torch_ortConfig.cmake" @ONLY)
foreach(header torch_ort.h checkpoint.h)
  configure_file(backend/${header} "${lib}/include/torch_ort/${header}" COPYONLY)
endforeach()
install(FILES "${lib}/torch_version.txt" DESTINATION torch_ort/lib)
install(DIRECTORY "${lib}/cmake" "${lib}/include" DESTINATION torch_ort/lib)

if(TORCH_ORT_TESTS)
  enable_testing()
  add_subdirectory(test/cpp)
  include(cmake/ClangTidy.cmake)
endif()
