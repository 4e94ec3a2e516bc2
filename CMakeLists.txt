cmake_minimum_required(VERSION 3.26)
project(fp8conv LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# A switch must name every value of its enum, so that a new type without its rules does not compile.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>)
# A fused multiply-add rounds once where the reference rounds twice.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native csrc/module.cpp)
add_library(cpu OBJECT csrc/cpu/backend.cpp)
target_link_libraries(_native PRIVATE cpu Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${name} PRIVATE KERNELS=kernels_${name})
  target_compile_options(${name} PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mfma -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512)
endif()

option(FP8CONV_CUDA "Build the CUDA kernels (Linux only)" ON)
if(FP8CONV_CUDA AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  include(csrc/cuda/toolkit.cmake)
  # The slowest files come first, and each compiles its GPU families side by side, so no core idles.
  add_library(gpu OBJECT csrc/cuda/encode_warp.cu csrc/cuda/decode.cu csrc/cuda/two_pass.cu
                         csrc/cuda/encode_block.cu csrc/cuda/feedback.cu csrc/cuda/plain_fp4.cu
                         csrc/cuda/low_rank.cu csrc/cuda/backend.cu csrc/cuda/transpose.cu)
  target_compile_options(gpu PRIVATE --fmad=false --threads=0)
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES OFF LINKER_LANGUAGE CXX)
  target_link_libraries(_native PRIVATE gpu ${cudart} ${CMAKE_DL_LIBS} rt)
else()
  target_sources(_native PRIVATE csrc/cuda/absent.cpp)
endif()

install(TARGETS _native LIBRARY DESTINATION fp8conv)
install(DIRECTORY configs DESTINATION fp8conv)
