# The .deb, which scripts/package builds.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The hccl developers" CACHE STRING "The package's maintainer")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "The library, its headers, and the commands hccl, hccl-perf and hccl-test-rdma.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# These are loaded at run time, if they are there.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, ibverbs-providers")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libfabric1)

# CPack's own list of libraries would tell other packages that this one provides NCCL.
set(control ${PROJECT_BINARY_DIR}/deb-control)
file(WRITE ${control}/shlibs "libhccl ${PROJECT_VERSION_MAJOR} hccl (>= ${PROJECT_VERSION})\n")
file(WRITE ${control}/triggers "activate-noawait ldconfig\n")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${control}/shlibs ${control}/triggers)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

include(CPack)
