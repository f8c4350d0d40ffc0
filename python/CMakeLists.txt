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
add_custom_target(library ALL DEPENDS hccl hccl_cli hccl_perf)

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

# The programs must ask the loader for that file's name, and not for the library's soname. So they
# are linked first with a copy whose soname is the file's name, and which is not installed. The real
# library keeps its soname, by which a process tells it from Huawei's and Intel's libhccl.so.
add_library(link_copy SHARED $<TARGET_OBJECTS:hccl>)
set_target_properties(link_copy PROPERTIES OUTPUT_NAME hccl LINKER_LANGUAGE CXX)
foreach(property LINK_LIBRARIES LINK_OPTIONS)
  get_target_property(value hccl ${property})
  set_property(TARGET link_copy PROPERTY ${property} ${value})
endforeach()
add_dependencies(link_copy hccl)
foreach(program hccl_cli hccl_perf)
  add_dependencies(${program} link_copy)
  # The old kind of run path comes before LD_LIBRARY_PATH, where those other libraries may be.
  target_link_options(${program} PRIVATE
    LINKER:--disable-new-dtags,--no-as-needed,$<TARGET_FILE:link_copy>,--as-needed)
  set_target_properties(${program} PROPERTIES INSTALL_RPATH $ORIGIN/../lib
                                              INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${program} DESTINATION hccl/bin)
endforeach()
if(TARGET hccl_perf_mpi)
  install(TARGETS hccl_perf_mpi DESTINATION hccl/lib)
endif()
install(FILES _hccl_commands.py DESTINATION .)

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
