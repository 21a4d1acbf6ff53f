# The GPU tests. Those for hardware are built in tests/, and skip where there is no GPU. All GPU tests are
# also linked to the doubles, and built in tests/emulated/.

include(kernel_check.cmake)
add_library(gpu_step_objects OBJECT test_gpu_step.c random_run.c)
add_executable(test_gpu_step ${HALAY_DEVICE_CODE})
target_link_libraries(test_gpu_step PRIVATE gpu_step_objects test_support ${HALAY_CUDA_RUNTIME})

test_program(test_real_nccl.c)
register(real_nccl quick test_real_nccl)
register(hardware.kernels hardware kernel_check)
foreach(ranks 1 2)
  register_on_ranks(hardware.step ${ranks} hardware test_gpu_step)
  foreach(name borrowed checkpoints misuse named non_finite outfeed precision reference_optimizers reference_training
               stress)
    register_on_ranks(hardware.${name} ${ranks} hardware test_${name} cuda)
  endforeach()
endforeach()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT NCCL_INCLUDE_DIR OR NOT TARGET CUDA::cublas)
  register_skip(emulated "the doubles are built from the headers of NCCL and cuBLAS, and one is missing")
  return()
endif()
include_directories(SYSTEM ${NCCL_INCLUDE_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/emulated)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set(CMAKE_CXX_STANDARD 17)
set(doubles ${PROJECT_SOURCE_DIR}/tests/doubles)

# The doubles of NCCL and cuBLAS have the real libraries' sonames. In a program that is linked to them,
# dlopen therefore returns the double.
add_library(cuda_double SHARED ${doubles}/device.c ${doubles}/memory.c ${doubles}/races.c
                               ${doubles}/streams.c ${doubles}/simt.c)
add_library(nccl_double SHARED ${doubles}/nccl.c ${doubles}/nccl_transport.c)
add_library(cublas_double SHARED ${doubles}/cublas.c)
set_target_properties(cuda_double nccl_double cublas_double PROPERTIES C_VISIBILITY_PRESET default)
set_target_properties(nccl_double PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
set_target_properties(cublas_double PROPERTIES OUTPUT_NAME cublas SOVERSION ${CUDAToolkit_VERSION_MAJOR})
target_link_libraries(cuda_double PUBLIC Threads::Threads)
target_compile_options(cuda_double PRIVATE -fno-semantic-interposition)
target_link_options(cuda_double PRIVATE LINKER:-Bsymbolic-functions)
target_link_libraries(nccl_double PUBLIC cuda_double)
target_link_libraries(cublas_double PUBLIC cuda_double BLAS::BLAS ${CMAKE_DL_LIBS})
target_compile_options(nccl_double PRIVATE -Wno-missing-prototypes) # nccl.h lacks two prototypes
# An RPATH, unlike a RUNPATH, wins over a toolkit on LD_LIBRARY_PATH.
target_link_options(cuda_double INTERFACE LINKER:--no-as-needed,--disable-new-dtags)

add_library(emulated_kernels OBJECT ${doubles}/emulated_kernels.cpp)
add_library(emulated_train_kernels OBJECT ${doubles}/emulated_train_kernels.cpp)
# Neither AddressSanitizer nor a shadow stack can follow the fibers; the emulation checks bounds itself.
set(fiber_flags -fno-sanitize=address -fcf-protection=none)
set_source_files_properties(${doubles}/simt.c PROPERTIES COMPILE_OPTIONS "${fiber_flags}")
foreach(target emulated_kernels emulated_train_kernels)
  target_compile_options(${target} PRIVATE ${fiber_flags} -O1 -Wno-unknown-pragmas -fno-exceptions)
endforeach()

# The arguments after the name are the sources, then LIBRARIES and the libraries.
function(emulated_program name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" LIBRARIES)
  add_executable(emulated_${name} ${given_UNPARSED_ARGUMENTS})
  target_link_libraries(emulated_${name} PRIVATE ${given_LIBRARIES} emulated_kernels nccl_double)
  set_target_properties(emulated_${name} PROPERTIES OUTPUT_NAME ${name})
endfunction()

foreach(name kernel_check kernel_speed)
  emulated_program(${name} ${HALAY_KERNEL_OBJECTS} LIBRARIES ${name}_objects)
endforeach()
emulated_program(halay-train ${HALAY_HOST_OBJECTS}
                 LIBRARIES train_objects emulated_train_kernels cublas_double ${HALAY_SYSTEM_LIBRARIES})
emulated_program(halay-bench ${HALAY_HOST_OBJECTS} LIBRARIES bench_objects ${HALAY_SYSTEM_LIBRARIES})
emulated_program(test_gpu_step LIBRARIES gpu_step_objects test_support)
foreach(name borrowed checkpoints log_writers misuse named non_finite outfeed precision reference_optimizers
             reference_training resuming stress uneven weights)
  file(GLOB_RECURSE source ${PROJECT_SOURCE_DIR}/tests/ranks/test_${name}.c)
  emulated_program(test_${name} ${source} LIBRARIES test_support)
endforeach()
emulated_program(test_kernel_races test_kernel_races.c LIBRARIES test_support)
add_library(layers OBJECT layers.c)
foreach(name test_gpu_choice test_gpu_costs test_gpu_order test_gpu_compression faulty_gpu_job aborted_gpu_job)
  emulated_program(${name} ${name}.c LIBRARIES layers test_support)
endforeach()
emulated_program(phased_job ../programs/jobs/phased_job.c LIBRARIES test_support)
target_link_options(emulated_phased_job PRIVATE ${phases})
add_executable(cuda_misuse_job cuda_misuse_job.c)
target_link_libraries(cuda_misuse_job PRIVATE nccl_double MPI::MPI_C)

register(emulated.kernels emulated emulated_kernel_check)
register(emulated.few_kernels emulated emulated_kernel_check 20)
register(emulated.kernel_races "emulated;quick" emulated_test_kernel_races)
foreach(ranks RANGE 1 4)
  register_on_ranks(emulated.step ${ranks} emulated emulated_test_gpu_step)
  register_on_ranks(emulated.reference_optimizers ${ranks} "emulated;reference" emulated_test_reference_optimizers cuda)
  register_on_ranks(emulated.costs ${ranks} emulated emulated_test_gpu_costs)
  if(ranks GREATER 1)
    register_on_ranks(emulated.choice ${ranks} emulated emulated_test_gpu_choice)
    register_on_ranks(emulated.order ${ranks} emulated emulated_test_gpu_order)
  endif()
endforeach()
foreach(ranks 1 2 4)
  foreach(name borrowed checkpoints misuse named non_finite outfeed precision)
    register_on_ranks(emulated.${name} ${ranks} emulated emulated_test_${name} cuda)
  endforeach()
  register_on_ranks(emulated.reference_training ${ranks} "emulated;reference" emulated_test_reference_training cuda)
endforeach()
foreach(ranks 1 2 5)
  register_on_ranks(emulated.stress ${ranks} emulated emulated_test_stress cuda 3)
endforeach()
register_on_hosts(emulated.precision aaabb emulated_test_precision cuda *summed_in_float32)
register_on_hosts(emulated.compression aaabb emulated_test_gpu_compression)
register_on_hosts(emulated.stress aaabb emulated_test_stress cuda 1)
register_on_ranks(emulated.resuming 2 emulated emulated_test_resuming cuda)
register_on_ranks(emulated.weights 2 emulated emulated_test_weights cuda)
register_on_ranks(emulated.uneven 2 emulated emulated_test_uneven cuda)
register_on_ranks(emulated.log_writers 2 emulated emulated_test_log_writers cuda)
# These have more ranks than one kernel launch can sum.
register_on_ranks(emulated.step 10 emulated emulated_test_gpu_step 3 reproducible*)
register_on_ranks(emulated.precision 9 emulated emulated_test_precision cuda *summed_in_float32)

# These are slow, and the same tests run on other numbers of ranks, so only a thorough run includes them.
set_property(TEST emulated.step.4 emulated.precision.1 emulated.precision.4 emulated.stress.1 emulated.checkpoints.4
             APPEND PROPERTY LABELS thorough)
