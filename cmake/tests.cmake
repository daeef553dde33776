# One GoogleTest program for each tests/cpp/*_test.cpp, named by its stem. The other sources there support them all.
include(cmake/googletest.cmake)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
set(support_sources ${test_sources})
list(FILTER test_sources INCLUDE REGEX "_test\\.cpp$")
list(FILTER support_sources EXCLUDE REGEX "_test\\.cpp$")

add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE tests/cpp)
target_link_libraries(test_settings INTERFACE warpweld GTest::gmock GTest::gtest Threads::Threads)
# Optimising GoogleTest's macros takes far longer than running them.
target_compile_options(test_settings INTERFACE ${warnings} -O0)
if(support_sources)
  add_library(test_support STATIC ${support_sources})
  target_link_libraries(test_support PUBLIC test_settings)
endif()

foreach(source IN LISTS test_sources)
  cmake_path(GET source STEM name)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE $<TARGET_NAME_IF_EXISTS:test_support> test_settings GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endforeach()

add_library(mock_driver SHARED tests/mock_driver/mock_driver.cpp)
target_include_directories(mock_driver PUBLIC src tests/mock_driver)
target_link_libraries(mock_driver PRIVATE ${CMAKE_DL_LIBS})
target_link_libraries(executor_test PRIVATE mock_driver)
target_link_libraries(plans_test PRIVATE mock_driver)
target_link_libraries(sharing_test PRIVATE mock_driver)
target_link_libraries(model_test PRIVATE mock_driver)
target_compile_definitions(model_test PRIVATE KEPT_MODELS="${PROJECT_SOURCE_DIR}/tests/python/models")

find_path(cuda_headers cuda.h PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(cuda_headers)
  target_include_directories(declarations_test SYSTEM PRIVATE "${cuda_headers}")
endif()

add_test(NAME installed_library
         COMMAND "${CMAKE_COMMAND}" "-Dbuild=${PROJECT_BINARY_DIR}" "-Dexample=${PROJECT_SOURCE_DIR}/examples/cpp"
                 "-Dgenerator=${CMAKE_GENERATOR}" "-Dmake=${CMAKE_MAKE_PROGRAM}" "-Dcompiler=${CMAKE_CXX_COMPILER}"
                 "-Dmodule=$<$<TARGET_EXISTS:_core>:$<TARGET_FILE:_core>>"
                 -P "${PROJECT_SOURCE_DIR}/tests/cpp/library/installed_library.cmake")

add_executable(generate examples/cpp/generate.cpp)
target_compile_options(generate PRIVATE ${warnings} -O0)
target_link_libraries(generate PRIVATE warpweld)
if(TARGET _core)
  add_test(NAME generation COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tests/cpp/library/generation.py"
                                   $<TARGET_FILE:generate> distilgpt2)
  set_tests_properties(generation PROPERTIES SKIP_RETURN_CODE 77)
endif()
