# Enables CUDA with the first of: $CUDACXX, an nvcc of version 12 or later on PATH that works with
# this system's compiler and C library, and the nvcc from NVIDIA's wheels, which pyproject.toml puts
# in the build environment.

# An nvcc rejects compilers and C libraries that are newer than it is, so each must prove itself.
function(is_working_nvcc accepted candidate)
  set(probe ${CMAKE_BINARY_DIR}/probe.cu)
  file(WRITE ${probe} "#include <math.h>\n#include <functional>\n#include <string>\n"
                      "static_assert(__CUDACC_VER_MAJOR__ >= 12, \"too old\");\n")
  if(DEFINED ENV{CUDAHOSTCXX})
    set(host -ccbin $ENV{CUDAHOSTCXX})
  endif()
  execute_process(COMMAND ${candidate} ${host} -std=c++17 -c ${probe} -o ${probe}.o
                  RESULT_VARIABLE failed OUTPUT_VARIABLE text ERROR_VARIABLE text)
  if(failed)
    message(STATUS "${candidate} does not work here: ${failed} ${text}")
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

set(without_cuda "Or set FP8CONV_CUDA=OFF to build for the CPU alone.")
if(DEFINED ENV{CUDACXX})
  set(works TRUE)
  is_working_nvcc(works $ENV{CUDACXX})
  if(NOT works)
    message(FATAL_ERROR "CUDACXX names no nvcc that works here; unset it. ${without_cuda}")
  endif()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE wheel_folders)
  list(TRANSFORM wheel_folders APPEND /nvidia/cu13/bin)
  find_program(nvcc nvcc PATHS ENV PATH ${wheel_folders} NO_DEFAULT_PATH VALIDATOR is_working_nvcc)
  if(NOT nvcc)
    message(FATAL_ERROR "No nvcc 12 or later works with this system's compiler. Build with "
                        "isolation, so that pip fetches one, or name an older compiler in "
                        "CUDAHOSTCXX. ${without_cuda}")
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "")
  if(nvcc MATCHES "(.*/nvidia/cu13)/bin/nvcc")  # The wheels have lib where nvcc expects lib64.
    set(CMAKE_CUDA_FLAGS_INIT "-L${CMAKE_MATCH_1}/lib")
  endif()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(default_architectures TRUE)
  set(CMAKE_CUDA_ARCHITECTURES 80)
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# Machine code for every family from Ampere on, and PTX for those to come.
if(default_architectures)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    # Blackwell's is assembled from Hopper's PTX, which spares two runs of the slow front end.
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90,code=[sm_100,sm_120]>")
  endif()
endif()

find_library(cudart cudart_static REQUIRED HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
