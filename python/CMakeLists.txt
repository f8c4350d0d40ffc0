# The native part of the Python package. pip builds it, as pyproject.toml says.
cmake_minimum_required(VERSION 3.22)
project(hccl_python LANGUAGES C CXX)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH root)

find_package(PkgConfig QUIET)
# An active conda environment has an abseil too, which the next change of PyTorch would replace.
find_package(absl QUIET NO_SYSTEM_ENVIRONMENT_PATH)
if(NOT absl_FOUND)
  find_package(absl QUIET)
endif()
if(PkgConfig_FOUND)
  pkg_check_modules(needed QUIET libhwy hwloc)
endif()
if(NOT absl_FOUND OR NOT needed_FOUND)
  message(FATAL_ERROR "hccl needs pkg-config, abseil, Highway, hwloc, CLI11 and nlohmann-json. On "
                      "Debian or Ubuntu, run scripts/install-packages build from its repository.")
endif()

add_subdirectory(${root} library EXCLUDE_FROM_ALL)
add_custom_target(library ALL DEPENDS hccl)

# A wheel holds no links, so the one file has the name that the linker looks for. It keeps its run
# path, for dependencies that lie outside the loader's.
install(FILES $<TARGET_FILE:hccl> DESTINATION hccl/lib RENAME libhccl.so)
install(FILES ${root}/include/hccl/hccl.h ${root}/include/hccl/cuda.h
        DESTINATION hccl/include/hccl)
# It imports the package for HCCL_REPLACE where PyTorch has been told to load no plug-ins.
install(FILES hccl.pth DESTINATION .)
install(DIRECTORY hccl/csrc DESTINATION hccl)
file(STRINGS shared-headers.txt shared_headers)
list(TRANSFORM shared_headers PREPEND ${root}/)
install(FILES ${shared_headers} DESTINATION hccl/csrc)

# Compiles the extension for the PyTorch that the user has, which pip hides from a build with these
# two variables. Where that fails, the first use compiles it, or says why it cannot.
find_package(Python REQUIRED COMPONENTS Interpreter)
install(CODE "
  execute_process(
    COMMAND \"${CMAKE_COMMAND}\" -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
            TORCH_DEVICE_BACKEND_AUTOLOAD=0 \"${Python_EXECUTABLE}\"
            \"${PROJECT_SOURCE_DIR}/hccl/_build.py\" \"\${CMAKE_INSTALL_PREFIX}/hccl\"
    RESULT_VARIABLE failed ERROR_VARIABLE reason)
  if(failed)
    message(STATUS \"The extension is left to its first use: \${reason}\")
  endif()")
