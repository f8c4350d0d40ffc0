if(NOT HCCL_CUDA)
  return()
endif()

find_path(HCCL_NCCL_INCLUDE_DIR nccl.h HINTS ${HCCL_CUDA_INCLUDE_DIR})
find_library(HCCL_NCCL_LIBRARY nccl HINTS ${HCCL_CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib64 lib)
set(version 0)
if(HCCL_NCCL_INCLUDE_DIR AND HCCL_NCCL_LIBRARY)
  file(STRINGS ${HCCL_NCCL_INCLUDE_DIR}/nccl.h line REGEX "define NCCL_VERSION_CODE")
  string(REGEX MATCH "[0-9]+" version "${line}")
endif()

# A program for NVIDIA's header and library, which gets ours as a user's would.
if(version MATCHES "^228")
  hccl_test(nccl_test SOURCES abi_test.cc failure_test.cc nccl_test.cc
            USES cuda_mock ${HCCL_NCCL_LIBRARY} LABELS threads)
  target_include_directories(nccl_test PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(nccl_test SYSTEM PRIVATE ${HCCL_NCCL_INCLUDE_DIR})
  set_target_properties(nccl_test PROPERTIES ENABLE_EXPORTS ON)
  add_dependencies(nccl_test hccl_nccl)
  set_property(TEST nccl_test APPEND PROPERTY ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:hccl_nccl>)
  set(nvidias ${HCCL_NCCL_LIBRARY})
else()
  message(STATUS "NCCL 2.28 is not installed, so nccl_test is left out")
endif()

if(NOT HCCL_SANITIZE)
  add_test(NAME nccl_library_test
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/library_test.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}
                   ${CMAKE_INSTALL_LIBDIR} ${nvidias})
endif()
