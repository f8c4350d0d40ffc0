hccl_module(topology USES hccl_base absl::inlined_vector PkgConfig::hwloc)
target_link_libraries(hccl_topology PRIVATE nlohmann_json::nlohmann_json)
# Optimising the JSON library would take most of this folder's build time, and gain nothing.
set_source_files_properties(json_file.cc PROPERTIES COMPILE_OPTIONS -O0)
