hccl_test(control_test SOURCES launcher_test.cc listener_test.cc quorum_test.cc rendezvous_test.cc
          membership_test.cc USES hccl_control)

# mock_network.cc takes the place of the event loop, the connections and the clock.
hccl_test(agreement_test SOURCES agreement_test.cc mock_network.cc
          ${PROJECT_SOURCE_DIR}/src/control/agreement.cc
          ${PROJECT_SOURCE_DIR}/src/control/ballot_tree.cc USES hccl_base)
target_link_options(agreement_test PRIVATE LINKER:--wrap=_ZNSt6chrono3_V212steady_clock3nowEv)

if(NOT HCCL_SANITIZE)
  # What scripts/test-cluster runs.
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_executable(time_start time_start.c)
  target_link_libraries(time_start PRIVATE hccl::hccl)
  if(MPI_C_FOUND)
    add_executable(beside_mpi beside_mpi.c)
    target_link_libraries(beside_mpi PRIVATE hccl::hccl MPI::MPI_C)
  endif()
  add_executable(print_rank print_rank.c)
  target_link_libraries(print_rank PRIVATE hccl::hccl)
  add_test(NAME launchers_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launchers_test.sh
                                       $<TARGET_FILE:print_rank> $<TARGET_FILE:hccl_cli>)
  set_tests_properties(launchers_test PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
  add_test(NAME cluster_test COMMAND ${PROJECT_SOURCE_DIR}/scripts/test-cluster quick)
  set_tests_properties(cluster_test PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77
                                               ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
