cmake_minimum_required(VERSION 3.22)
project(warpweld VERSION 0.1.0 LANGUAGES CXX)

option(WARPWELD_PYTHON "Build the Python module" OFF)
option(WARPWELD_TESTS "Build the C++ tests" OFF)
set(WARPWELD_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Designated initialisers leave fields at their defaults on purpose.
set(warnings -Wall -Wextra -Wno-missing-field-initializers)

include(cmake/bound_jobs.cmake)
include(cmake/quick.cmake)

# Generates `function`.cpp, which defines a function of that name that returns the text of the folder's files.
function(embed function folder pattern)
  set(folder "${PROJECT_SOURCE_DIR}/${folder}")
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${folder}/${pattern}")
  add_custom_command(
    OUTPUT ${function}.cpp
    COMMAND "${CMAKE_COMMAND}" "-Dfolder=${folder}" "-Dfiles=${files}" -Dfunction=${function}
            -P "${PROJECT_SOURCE_DIR}/cmake/embed_files.cmake"
    DEPENDS ${files} cmake/embed_files.cmake
    VERBATIM)
endfunction()
embed(device_headers src/device *.cuh)  # NVRTC compiles them at run time.
embed(export_support_files src/program/exported *.in)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" src/*.cpp)
set(binding_sources ${sources})
set(emulator_sources ${sources})
list(FILTER binding_sources INCLUDE REGEX "^src/bindings/")
list(FILTER emulator_sources INCLUDE REGEX "^src/emulator/")
list(FILTER sources EXCLUDE REGEX "^src/bindings/")

find_package(Threads REQUIRED)
add_library(warpweld STATIC ${sources} device_headers.cpp export_support_files.cpp)
add_library(warpweld::warpweld ALIAS warpweld)
target_compile_features(warpweld PUBLIC cxx_std_20)
target_include_directories(warpweld PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>"
                                           "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
# Folded constants and emulated instructions must round once per operation, on every host.
target_compile_options(warpweld PRIVATE ${warnings} -ffp-contract=off)
target_link_libraries(warpweld PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
include(cmake/json.cmake)
# The emulator sets rounding modes, and is too slow in any build unless its loops over lanes vectorise.
set_source_files_properties(${emulator_sources} PROPERTIES COMPILE_OPTIONS "-O3;-frounding-math;-fno-math-errno;-fno-trapping-math"
                                                           SKIP_PRECOMPILE_HEADERS ON)
precompile_headers(warpweld)

if(WARPWELD_SANITIZE)
  include(cmake/sanitizers.cmake)
endif()

if(WARPWELD_PYTHON AND binding_sources)
  # STABLE_ABI takes effect only with the last component, which `make wheel` asks for.
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  target_compile_options(_core PRIVATE ${warnings})
  target_link_libraries(_core PRIVATE warpweld)
  precompile_headers(_core <nanobind/nanobind.h>)
  install(TARGETS _core LIBRARY DESTINATION warpweld COMPONENT python EXCLUDE_FROM_ALL)
  if(SKBUILD_STATE STREQUAL "wheel")
    include(cmake/notices.cmake)
  endif()
endif()

include(cmake/install.cmake)

if(WARPWELD_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
