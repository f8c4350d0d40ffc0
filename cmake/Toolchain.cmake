# Language levels, flags, and the function that turns a folder into a target.

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# A fused multiply-add would make results depend on the instruction set.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # GCC 12 reports it wrongly for "text" + std::string.
endif()
if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  add_compile_options(-Wthread-safety)
endif()
if(HCCL_WERROR)
  add_compile_options(-Werror)
endif()
if(HCCL_SANITIZE)
  add_compile_options(-fsanitize=${HCCL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${HCCL_SANITIZE})
  # Our fences order atomics alone, so TSan loses nothing by ignoring them.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

separate_arguments(extra_flags UNIX_COMMAND "${HCCL_EXTRA_FLAGS}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${extra_flags}>")

# hccl_module(NAME [RECURSE] [USES target...]) builds this folder's sources as hccl_NAME.
function(hccl_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg RECURSE "" USES)
  if(arg_RECURSE)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  else()
    file(GLOB sources CONFIGURE_DEPENDS *.cc)
  endif()
  add_library(hccl_${name} STATIC ${sources})
  target_include_directories(hccl_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src
                                                 ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(hccl_${name} PUBLIC ${arg_USES})
endfunction()

# hccl_tune(TARGET) is for the code that a small collective runs through. Without these flags, a
# prefetch for writing becomes one for reading, and a descriptor is cleared by a slow `rep stos`.
function(hccl_tune target)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_compile_options(${target} PRIVATE -mprfchw -mtune=skylake)
  endif()
endfunction()
