# The target `tidy`. Each file's check depends on its object file, so it runs again only when the
# file or one of its headers has changed.

find_program(CLANG_TIDY NAMES clang-tidy-19 clang-tidy REQUIRED)
set(stamps)
foreach(target torch_ort_core torch_ort torch_ort_gpu ${newest_simd} ${test_programs})
  if(NOT TARGET ${target})
    continue()
  endif()
  get_target_property(sources ${target} SOURCES)
  # Generated code is left out, but for the files that bring in the rules.
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(FILTER sources EXCLUDE REGEX "/kernels\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source STEM stem)
    cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE shown)
    string(MAKE_C_IDENTIFIER "${shown}" name)
    set(stamp "${PROJECT_BINARY_DIR}/tidy/${name}")
    # clang can read neither GCC's OpenMP header nor its precompiled ones.
    add_custom_command(
      OUTPUT "${stamp}"
      COMMAND "${CLANG_TIDY}" --quiet --extra-arg=-fno-openmp --extra-arg=-Wno-ignored-gch
              -p "${PROJECT_BINARY_DIR}" "--config-file=${PROJECT_SOURCE_DIR}/.clang-tidy" "${source}"
      COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
      DEPENDS .clang-tidy "$<FILTER:$<TARGET_OBJECTS:${target}>,INCLUDE,/${stem}\\.cpp\\.o$>"
      COMMENT "clang-tidy ${shown}")
    list(APPEND stamps "${stamp}")
  endforeach()
endforeach()
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/tidy")
add_custom_target(tidy DEPENDS ${stamps})
