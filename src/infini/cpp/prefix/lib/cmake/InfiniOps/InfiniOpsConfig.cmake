# Defines InfiniOps::infiniops, which brings InfiniRT::infinirt with it.

# The headers are shared, so only the InfiniRT of this prefix will do, whatever the cache names.
get_filename_component(InfiniRT_DIR "${CMAKE_CURRENT_LIST_DIR}/../InfiniRT" ABSOLUTE)
include(CMakeFindDependencyMacro)
find_dependency(InfiniRT CONFIG)

if(NOT TARGET InfiniOps::infiniops)
  get_filename_component(_infiniops_lib "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
  add_library(InfiniOps::infiniops SHARED IMPORTED)
  set_target_properties(InfiniOps::infiniops PROPERTIES
    IMPORTED_LOCATION "${_infiniops_lib}/libinfiniops.so"
    IMPORTED_SONAME libinfiniops.so
    INTERFACE_LINK_LIBRARIES InfiniRT::infinirt)
  unset(_infiniops_lib)
endif()
