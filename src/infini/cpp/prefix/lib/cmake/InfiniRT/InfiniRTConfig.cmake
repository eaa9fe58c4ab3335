# Defines InfiniRT::infinirt. Paths are relative to this file, so the prefix can be moved.

set(InfiniRT_ENABLED_BACKENDS cpu)
set(InfiniRT_WITH_CPU ON)
foreach(_infinirt_backend NVIDIA ILUVATAR HYGON THEAD METAX MARS MOORE CAMBRICON ASCEND)
  set(InfiniRT_WITH_${_infinirt_backend} OFF)
endforeach()
unset(_infinirt_backend)

if(NOT TARGET InfiniRT::infinirt)
  get_filename_component(_infinirt_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  # CMake searches an imported target's include folder last, so a project's own tensor.h or
  # config.h is found before ours.
  add_library(InfiniRT::infinirt SHARED IMPORTED)
  set_target_properties(InfiniRT::infinirt PROPERTIES
    IMPORTED_LOCATION "${_infinirt_prefix}/lib/libinfinirt.so"
    IMPORTED_SONAME libinfinirt.so
    INTERFACE_COMPILE_DEFINITIONS WITH_CPU=1
    INTERFACE_COMPILE_FEATURES cxx_std_17
    INTERFACE_INCLUDE_DIRECTORIES "${_infinirt_prefix}/include")
  unset(_infinirt_prefix)
endif()
