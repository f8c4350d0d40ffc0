hccl_test(bypass_test SOURCES dynamic_test.cc engines_test.cc graph_test.cc one_sided_test.cc tags_test.cc
          random_program.cc random_program_test.cc trigger_test.cc zero_copy_test.cc
          USES hccl_test_trial hccl_topology LABELS threads)
# Its files share their headers, whose parsing is most of their cost.
set_target_properties(bypass_test PROPERTIES UNITY_BUILD ON)
