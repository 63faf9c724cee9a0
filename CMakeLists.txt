cmake_minimum_required(VERSION 3.18)
project(fastrec LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-trapping-math)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# Linked by name only: at run time it resolves to the runtime that torch has loaded.
find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/bind_batches.cpp csrc/bind_encoders.cpp
                    csrc/bind_intents.cpp csrc/batches.cpp csrc/lanes.cpp)

# The CPU kernels are one source, compiled once for each instruction set. Keep the sets in rising
# order and link-time optimisation off: of an inline std:: function that several objects define,
# the linker keeps the first, which must run wherever any of the others would.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE FASTREC_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_sources(_C PRIVATE $<TARGET_OBJECTS:${isa}>)
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mprfchw)
  set(AVX512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprfchw)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
endif()
