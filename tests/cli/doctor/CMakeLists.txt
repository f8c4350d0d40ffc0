set(diagnose check_measurements.cc check_rank.cc compare_ranks.cc finding.cc diagnose.cc pairs.cc)
list(TRANSFORM diagnose PREPEND ${PROJECT_SOURCE_DIR}/src/cli/doctor/)
target_sources(cli_test PRIVATE doctor_test.cc ${diagnose})
