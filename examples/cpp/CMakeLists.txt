# cmake -S examples/cpp -B build -DCMAKE_PREFIX_PATH="$(infini config --prefix)"
# cmake --build build && build/transformer_block
cmake_minimum_required(VERSION 3.16)
project(transformer_block CXX)

find_package(InfiniOps CONFIG REQUIRED)

add_executable(transformer_block main.cc reference.cc)
target_link_libraries(transformer_block PRIVATE InfiniOps::infiniops)
