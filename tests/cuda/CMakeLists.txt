if(HCCL_CUDA)
  hccl_test(cuda_test SOURCES errors_test.cc exit_test.cc failed_stream_test.cc gpus.cc
                              host_path_test.cc options_test.cc peer_path_test.cc replay_test.cc
            USES cuda_mock hccl_test_trial LABELS threads)
  if(HCCL_VERBS_INCLUDE_DIR)
    target_sources(cuda_test PRIVATE gpudirect_test.cc)
    target_link_libraries(cuda_test PRIVATE verbs_mock)
    target_compile_definitions(cuda_test PRIVATE VERBS_FRONT="$<TARGET_FILE:verbs_mock_front>")
    add_dependencies(cuda_test verbs_mock_front)
  endif()

  hccl_test(cuda_nearest_nic_test SOURCES nearest_nic_test.cc USES cuda_mock hccl_cuda)

  hccl_test(cuda_late_driver_test SOURCES late_driver_test.cc USES hccl ${CMAKE_DL_LIBS})
  target_include_directories(cuda_late_driver_test SYSTEM PRIVATE ${HCCL_CUDA_INCLUDE_DIR})
  target_compile_definitions(cuda_late_driver_test PRIVATE
                             MOCK_DRIVER="$<TARGET_SONAME_FILE:cuda_mock>")
  add_dependencies(cuda_late_driver_test cuda_mock)
endif()
