# Finds the headers of nlohmann/json: installed ones, or else those of the Python package, which `pip install` brings.
# Only one source includes them, so the installed library does not pass them on.
set(json_hint "")
find_program(python_with_json NAMES ${Python_EXECUTABLE} python3 NO_CACHE)
if(python_with_json)
  execute_process(COMMAND "${python_with_json}" -c
                          "from importlib.util import find_spec; print(*find_spec('nlohmann_json').submodule_search_locations)"
                  OUTPUT_VARIABLE json_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(json_headers nlohmann/json.hpp PATHS "${json_hint}/include" NO_CACHE)
if(NOT json_headers)
  message(FATAL_ERROR "warpweld needs nlohmann/json. Install it (Debian: nlohmann-json3-dev, Fedora: json-devel, "
                      "conda-forge: nlohmann_json, pip: nlohmann-json).")
endif()
if(NOT json_headers IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  set_source_files_properties(src/saved/json.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${json_headers}")
endif()
