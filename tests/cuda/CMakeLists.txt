if(HCCL_CUDA)
  hccl_test(cuda_test SOURCES errors_test.cc failed_stream_test.cc gpus.cc host_path_test.cc
                              peer_path_test.cc replay_test.cc
            USES cuda_double hccl_test_trial LABELS threads)
  if(HCCL_VERBS_INCLUDE_DIR)
    target_sources(cuda_test PRIVATE gpudirect_test.cc)
    target_link_libraries(cuda_test PRIVATE verbs_double)
    target_compile_definitions(cuda_test PRIVATE VERBS_FRONT="$<TARGET_FILE:verbs_double_front>")
    add_dependencies(cuda_test verbs_double_front)
  endif()
endif()
