# Builds core/ and kernels/, which need no MPI, as HALAY_KERNEL_OBJECTS. The device code is kept apart
# in HALAY_DEVICE_CODE, so that the tests can link an emulation instead.

file(GLOB sources CONFIGURE_DEPENDS core/*.c core/*/*.c kernels/*.c kernels/cpu/*.c)
list(FILTER sources EXCLUDE REGEX "/(hash|json).c$")
if(HALAY_HAS_CUDA)
  list(APPEND sources core/device/cuda/cuda_device.c kernels/cuda/backend.c kernels/cuda/cublas_library.c
       kernels/cuda/matrix_backend.c)
  add_library(halay_device_code OBJECT kernels/cuda/kernels.cu)
  set(HALAY_DEVICE_CODE $<TARGET_OBJECTS:halay_device_code>)
  set(HALAY_CUDA_RUNTIME CUDA::cudart_static)
else()
  list(APPEND sources kernels/cuda/without_cuda.c)
endif()
add_library(halay_kernels OBJECT ${sources})
set(HALAY_KERNEL_OBJECTS $<TARGET_OBJECTS:halay_kernels>)

# loops.c is among the sources above as the plain reference, and is built again for each instruction set.
function(halay_vector_kernels name)
  string(TOUPPER ${name} upper)
  add_library(halay_${name} OBJECT kernels/cpu/loops.c)
  target_compile_definitions(halay_${name} PRIVATE BUILD_${upper})
  target_compile_options(halay_${name} PRIVATE ${ARGN})
  set(HALAY_KERNEL_OBJECTS ${HALAY_KERNEL_OBJECTS} $<TARGET_OBJECTS:halay_${name}> PARENT_SCOPE)
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  halay_vector_kernels(avx2 -mavx2 -mfma -mf16c)
  target_sources(halay_avx2 PRIVATE kernels/cpu/reduce.c)
  halay_vector_kernels(avx512 -mavx512f -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  halay_vector_kernels(neon)
endif()
