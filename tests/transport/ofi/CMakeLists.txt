if(NOT HCCL_SANITIZE)
  add_test(NAME without_libraries_test
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/without_libraries_test.sh ${PROJECT_BINARY_DIR}/bin)
  set_tests_properties(without_libraries_test PROPERTIES TIMEOUT 300)
endif()

if(NOT HCCL_OFI_INCLUDE_DIR)
  message(STATUS "No rdma/fabric.h: the libfabric tests are not built")
  return()
endif()

hccl_test(ofi_test
          SOURCES choice_test.cc efa_test.cc mock_objects.cc mock_traffic.cc providers_test.cc
                  rails_test.cc transport_test.cc
          USES hccl_link_conformance)
# efa_test.cc counts these system calls.
target_link_options(ofi_test PRIVATE LINKER:--wrap=send,--wrap=poll,--wrap=timerfd_settime)

if(NOT HCCL_SANITIZE)
  add_test(NAME ofi_collectives_test COMMAND ${PROJECT_SOURCE_DIR}/scripts/check-libfabric tcp shm)
  set_tests_properties(ofi_collectives_test PROPERTIES TIMEOUT 300
                                                       ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
  add_test(NAME ofi_cut_rails_test COMMAND ${PROJECT_SOURCE_DIR}/scripts/cut-rails ofi 2)
  set_tests_properties(ofi_cut_rails_test PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                                                     ENVIRONMENT BUILD=${PROJECT_BINARY_DIR})
endif()
