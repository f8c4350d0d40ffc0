cmake_minimum_required(VERSION 3.22)

# The version is stated once, in the public header.
file(READ include/hccl/hccl.h header)
string(REGEX MATCH "HCCL_MAJOR ([0-9]+)\n#define HCCL_MINOR ([0-9]+)\n#define HCCL_PATCH ([0-9]+)"
       _ "${header}")
project(hccl VERSION ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3} LANGUAGES C CXX
        DESCRIPTION "Collective communication compiled for message engines")

option(HCCL_WERROR "Treat warnings as errors" OFF)
set(HCCL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
set(HCCL_EXTRA_FLAGS "" CACHE STRING "Flags for compiling C++, which come last and are not linked with")
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

foreach(folder src/base src/ir src/topology src/algos src/compiler src/transport src/offload/kernels
               src/offload src/scheduler src/control src/comm src/cuda src/api src/chart src/cli nccl perf)
  add_subdirectory(${folder})
endforeach()

include(cmake/Install.cmake)

# A project that builds hccl as a part of itself has its own BUILD_TESTING, and its own packages.
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

option(BUILD_TESTING "Build the tests" ON)

add_subdirectory(examples)
include(cmake/Package.cmake)

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
