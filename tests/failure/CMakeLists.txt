add_library(hccl_test_jobs STATIC jobs.cc probes.cc traffic.cc)
target_include_directories(hccl_test_jobs PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(hccl_test_jobs PUBLIC hccl GTest::gtest)
target_compile_options(hccl_test_jobs PRIVATE -O1)

hccl_test(failure_threads_test SOURCES campaign_test.cc mismatch_test.cc teardown_test.cc
          USES hccl_test_jobs LABELS threads)
hccl_test(failure_test SOURCES culprit_test.cc diagnostics_test.cc exit_test.cc late_effects_test.cc
          links_test.cc memory_test.cc paused_timeout_test.cc peers_test.cc process_test.cc
          quorum_test.cc recovery_test.cc startup_test.cc USES hccl_test_jobs hccl_base)
if(HCCL_SANITIZE MATCHES thread)
  target_compile_definitions(failure_threads_test PRIVATE HCCL_TEST_TSAN)
endif()
