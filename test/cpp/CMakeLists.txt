find_package(GTest REQUIRED)
ask_python(onnxruntime_root onnxruntime "onnxruntime.__path__[0]")
file(GLOB onnxruntime_library "${onnxruntime_root}/capi/libonnxruntime.so.*")

# The graph and the planner, without PyTorch.
add_executable(core_test "${CMAKE_CURRENT_SOURCE_DIR}/graph_test.cpp"
                         "${CMAKE_CURRENT_SOURCE_DIR}/plan_test.cpp"
                         "${CMAKE_CURRENT_SOURCE_DIR}/size_table_test.cpp"
                         "${CMAKE_CURRENT_SOURCE_DIR}/host_driver_test.cpp"
                         "${CMAKE_CURRENT_SOURCE_DIR}/disk_cache_test.cpp"
                         "${CMAKE_CURRENT_SOURCE_DIR}/environment_test.cpp")
target_include_directories(core_test SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
target_link_libraries(core_test PRIVATE torch_ort_core GTest::gtest_main)

# The device, from a libtorch program without Python.
add_executable(device_test "${CMAKE_CURRENT_SOURCE_DIR}/device_test.cpp"
                           "${CMAKE_CURRENT_SOURCE_DIR}/context_test.cpp")
target_link_libraries(device_test PRIVATE torch_ort GTest::gtest_main)

set(test_programs core_test device_test)
foreach(program IN LISTS test_programs)
  target_compile_definitions(${program} PRIVATE ONNXRUNTIME_LIBRARY="${onnxruntime_library}")
  add_test(NAME ${program} COMMAND ${program})
  set_tests_properties(${program} PROPERTIES
    ENVIRONMENT "TORCH_ORT_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache")
endforeach()

# The examples are built here for clang-tidy. pytest builds them as a user would.
add_executable(classifier "${PROJECT_SOURCE_DIR}/examples/cpp/classifier.cpp")
target_include_directories(classifier SYSTEM PRIVATE "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/include")
target_link_libraries(classifier PRIVATE torch_ort)
target_compile_definitions(classifier PRIVATE ONNXRUNTIME_LIBRARY="${onnxruntime_library}")
add_library(serve OBJECT "${PROJECT_SOURCE_DIR}/examples/cpp/serve/serve.cpp")
target_include_directories(serve SYSTEM PRIVATE "${ONNXRUNTIME_INCLUDE_DIR}")
set(test_programs ${test_programs} classifier serve PARENT_SCOPE)
