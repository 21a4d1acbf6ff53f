# Finds the CUDA toolkit, and sets HALAY_HAS_CUDA if it can be used.

set(HALAY_HAS_CUDA OFF)
if(NOT HALAY_CUDA)
  return()
endif()

# The toolkit's own installer leaves nvcc off the PATH.
find_program(HALAY_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(HALAY_NVCC AND NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} ${HALAY_NVCC})
endif()
set(chosen_architectures "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}")
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  # Look again next time, in case one has been installed.
  unset(CMAKE_CUDA_COMPILER CACHE)
  if(HALAY_NVCC)
    message(WARNING "${HALAY_NVCC} cannot compile here, so Halay is built for the CPU only")
  endif()
  message(STATUS "No CUDA toolkit: building for the CPU only")
  return()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "CUDA ${CMAKE_CUDA_COMPILER_VERSION} is older than 12, so Halay is built for the CPU only")
  return()
endif()
find_package(CUDAToolkit REQUIRED)
set(HALAY_HAS_CUDA ON)

if(NOT chosen_architectures)
  # Code for one architecture also runs on its later minor versions, and the PTX of 75 on any GPU.
  set(architectures 75 80-real 86-real 90-real)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures" FORCE)
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# The host side needs nothing of C++'s runtime, so a C compiler can link it.
set(cuda_flags --fmad=false --threads=0 -Xptxas=-warn-spills,-warn-lmem-usage
               -Xcompiler=-fno-exceptions,-fno-threadsafe-statics)
if(HALAY_WERROR)
  list(APPEND cuda_flags -Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS})
