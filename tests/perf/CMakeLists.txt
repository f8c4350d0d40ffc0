add_library(faulty_allreduce MODULE faulty_allreduce.c)
set_target_properties(faulty_allreduce PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(faulty_allreduce PRIVATE hccl::hccl ${CMAKE_DL_LIBS})

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
hccl_test(perf_test SOURCES ${sources}
          ${PROJECT_SOURCE_DIR}/perf/comparison.cc
          ${PROJECT_SOURCE_DIR}/perf/pattern.cc
          ${PROJECT_SOURCE_DIR}/perf/random_values.cc
          ${PROJECT_SOURCE_DIR}/perf/histogram.cc
          USES hccl_base hccl_test_reference nlohmann_json::nlohmann_json)
target_include_directories(perf_test PRIVATE ${PROJECT_SOURCE_DIR}/perf)
add_dependencies(perf_test faulty_allreduce hccl_cli hccl_perf)
set_property(TEST perf_test APPEND PROPERTY ENVIRONMENT PERF=$<TARGET_FILE:hccl_perf>
             HCCL=$<TARGET_FILE:hccl_cli> FAULTY=$<TARGET_FILE:faulty_allreduce>)

if(HCCL_CUDA)
  target_compile_definitions(perf_test PRIVATE HCCL_HAS_CUDA)
  add_dependencies(perf_test cuda_mock)
  set_property(TEST perf_test APPEND PROPERTY ENVIRONMENT MOCK=$<TARGET_FILE_DIR:cuda_mock>)
endif()

if(TARGET hccl_perf_mpi)
  include(../mpi/Mpirun.cmake)
  list(JOIN mpirun " " mpirun)
  target_compile_definitions(perf_test PRIVATE HCCL_HAS_MPI)
  set_property(TEST perf_test APPEND PROPERTY ENVIRONMENT "MPIRUN=${mpirun}")
endif()

find_program(HCCL_PYTHON python3)
if(HCCL_PYTHON)
  add_test(NAME race_test COMMAND ${HCCL_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/race_test.py)
  set_property(TEST race_test PROPERTY ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/perf/race)
endif()

# scripts/count-instructions compiles this itself. The target lets the build and clang-tidy check it.
find_path(HCCL_VALGRIND_HEADERS valgrind/callgrind.h)
if(HCCL_VALGRIND_HEADERS)
  add_executable(counted_calls ${PROJECT_SOURCE_DIR}/perf/instructions/calls.cc)
  set_target_properties(counted_calls PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(counted_calls SYSTEM PRIVATE ${HCCL_VALGRIND_HEADERS})
  target_link_libraries(counted_calls PRIVATE hccl::hccl)
endif()
