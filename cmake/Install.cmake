# The library, its headers, and the files by which other projects find it. Programs have their
# install rules beside their sources.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hccl)

install(TARGETS hccl EXPORT hccl)
install(DIRECTORY include/hccl TYPE INCLUDE)
install(EXPORT hccl NAMESPACE hccl:: FILE hcclConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(hcclConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/hcclConfigVersion.cmake DESTINATION ${package_dir})

# Relative to the file itself, so that `cmake --install --prefix` can put the tree anywhere.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/hccl.pc.in hccl.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/hccl.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# hccl-test-rdma is a link, so that the script finds the files that it sources beside itself.
set(script_dir ${CMAKE_INSTALL_DATADIR}/hccl)
install(PROGRAMS scripts/test-rdma DESTINATION ${script_dir})
install(FILES scripts/help.sh scripts/steps.sh DESTINATION ${script_dir})
file(RELATIVE_PATH bin_to_script ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_FULL_DATADIR}/hccl/test-rdma)
file(CREATE_LINK ${bin_to_script} ${PROJECT_BINARY_DIR}/hccl-test-rdma SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/hccl-test-rdma TYPE BIN)
