# The two packages are released together.
include("${CMAKE_CURRENT_LIST_DIR}/../InfiniRT/InfiniRTConfigVersion.cmake")
