# Instruments the library and all that links it. With Clang's address sanitizer, it also builds the fuzzers.
set(sanitize -fsanitize=${WARPWELD_SANITIZE} -fno-sanitize-recover=all)
target_compile_options(warpweld PUBLIC ${sanitize} -fno-omit-frame-pointer)
target_compile_definitions(warpweld PUBLIC _GLIBCXX_ASSERTIONS)
target_link_options(warpweld PUBLIC ${sanitize})
# Instrumented loops do not vectorise, however long the compiler tries.
set_property(SOURCE ${emulator_sources} APPEND PROPERTY COMPILE_OPTIONS -O1)

if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND WARPWELD_SANITIZE MATCHES address)
  set(fuzzed ${emulator_sources} src/runtime/disk_cache.cpp src/runtime/nvrtc.cpp src/graph/verify.cpp)
  file(GLOB saved_sources RELATIVE "${PROJECT_SOURCE_DIR}" src/saved/*.cpp)
  list(APPEND fuzzed ${saved_sources})
  list(FILTER fuzzed EXCLUDE REGEX "^src/emulator/(barriers|grid|memory|ordering|shadow|warp)")  # They only run kernels.
  set_property(SOURCE ${fuzzed} APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  foreach(fuzzer ptx_fuzzer cache_fuzzer model_fuzzer)
    add_executable(${fuzzer} EXCLUDE_FROM_ALL tests/fuzz/${fuzzer}.cpp)
    target_compile_options(${fuzzer} PRIVATE ${warnings} -fsanitize=fuzzer)
    target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
    target_link_libraries(${fuzzer} PRIVATE warpweld)
  endforeach()
endif()

if(WARPWELD_SANITIZE MATCHES thread)
  # The loader picks among a function's clones before this sanitizer has started, and so would crash.
  set(cloned ${emulator_sources})
  list(FILTER cloned INCLUDE REGEX "instructions/|decoder")
  set_property(SOURCE ${cloned} APPEND PROPERTY COMPILE_OPTIONS "-Dtarget_clones(...)=noinline")
endif()
