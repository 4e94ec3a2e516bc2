# Enables CUDA with the first of: $CUDACXX, an nvcc of version 12 or later on PATH, and the nvcc
# from NVIDIA's wheels, which pyproject.toml puts in the build environment.

function(is_recent_nvcc accepted candidate)
  execute_process(COMMAND ${candidate} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE wheel_folders)
  list(TRANSFORM wheel_folders APPEND /nvidia/cu13/bin)
  find_program(nvcc nvcc PATHS ENV PATH ${wheel_folders} NO_DEFAULT_PATH VALIDATOR is_recent_nvcc)
  if(NOT nvcc)
    message(FATAL_ERROR "No nvcc 12 or later was found. Build with isolation, so that pip fetches "
                        "one, or set FP8CONV_CUDA=OFF for a CPU-only build.")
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
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

find_library(cudart cudart_static REQUIRED HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
