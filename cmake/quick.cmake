# What shortens a rebuild.

find_program(ccache ccache)
if(ccache AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With paths relative to the source, all checkouts share the cache. The rest lets it see through a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}"
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "${ccache}")
endif()

# The build type of `make quick`.
set(CMAKE_CXX_FLAGS_QUICK "-O1 -DNDEBUG")

# Only in that type, since a precompiled header hides a missing include, and clang-tidy cannot read GCC's.
function(precompile_headers target)
  if(CMAKE_BUILD_TYPE STREQUAL "Quick")
    target_precompile_headers(${target} PRIVATE <algorithm> <array> <cmath> <functional> <map> <memory> <mutex> <numeric>
                              <optional> <set> <span> <sstream> <string> <unordered_map> <variant> <vector> ${ARGN})
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
  endif()
endfunction()
