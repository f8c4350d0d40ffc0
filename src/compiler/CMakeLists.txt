hccl_module(compiler USES hccl_algos absl::flat_hash_map)
file(GLOB sources CONFIGURE_DEPENDS passes/*.cc sim/*.cc)
target_sources(hccl_compiler PRIVATE ${sources})

file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
