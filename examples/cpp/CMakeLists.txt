cmake_minimum_required(VERSION 3.22)
project(examples LANGUAGES CXX)

find_package(warpweld REQUIRED)
foreach(example rms_norm generate)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE warpweld::warpweld)
endforeach()
