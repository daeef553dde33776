# A wheel carries the notices of the libraries that are compiled into it.
set(notices "${SKBUILD_METADATA_DIR}/licenses")

execute_process(COMMAND "${Python_EXECUTABLE}" -c
                        "from importlib.metadata import files; print(next(f.locate() for f in files('nanobind') if f.name == 'LICENSE'))"
                OUTPUT_VARIABLE nanobind_license OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
install(FILES "${nanobind_license}" DESTINATION "${notices}" RENAME nanobind.txt COMPONENT python)

# These have theirs at the top of a header.
foreach(header "${json_headers}/nlohmann/json.hpp" "${NB_DIR}/ext/robin_map/include/tsl/robin_map.h")
  file(READ "${header}" text LIMIT 4096)
  string(REGEX MATCH "^[^#]*" text "${text}")
  cmake_path(GET header STEM name)
  file(WRITE "${PROJECT_BINARY_DIR}/notices/${name}.txt" "${text}")
  install(FILES "${PROJECT_BINARY_DIR}/notices/${name}.txt" DESTINATION "${notices}" COMPONENT python)
endforeach()
