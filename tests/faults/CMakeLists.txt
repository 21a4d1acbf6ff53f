# Builds fault_injection_job for the CPU and for the emulated GPU. The linker routes these calls to injector.c.

set(memory_calls asprintf mmap pthread_create regcomp)
set(MPI_calls Allgather Comm_create_group Comm_free Comm_group Comm_idup Comm_rank Comm_set_errhandler
              Comm_size Comm_split Comm_split_type Group_incl Iallreduce Ibcast Iprobe Irecv Isend Recv
              Request_free Test)
set(cuda_calls DeviceGetStreamPriorityRange DeviceSynchronize EventCreateWithFlags EventDestroy EventQuery
               EventRecord Free FreeAsync FreeHost GetDevice GetDeviceCount GetDeviceProperties HostAlloc Malloc
               MallocAsync MemGetInfo MemcpyAsync MemsetAsync PointerGetAttributes SetDevice StreamCreateWithPriority StreamDestroy
               StreamSynchronize StreamWaitEvent ThreadExchangeStreamCaptureMode)
set(nccl_calls GetUniqueId CommInitRankConfig CommGetAsyncError CommCount CommFinalize CommDestroy GroupStart
               GroupEnd Send Recv Broadcast AllGather AllReduce ReduceScatter)
list(TRANSFORM MPI_calls PREPEND MPI_)
list(TRANSFORM cuda_calls PREPEND cuda)
list(TRANSFORM nccl_calls PREPEND nccl)

# The arguments after the target are the families of calls to wrap: memory, MPI, cuda or nccl.
function(inject_faults target)
  set(wrapped malloc calloc realloc posix_memalign strdup free)
  set(text "")
  foreach(family ${ARGN})
    foreach(call ${${family}_calls})
      list(APPEND wrapped ${call})
      string(APPEND text "${family}_CALL(${call})\n")
    endforeach()
  endforeach()
  # The library finds the functions of MPI and NCCL with dlsym.
  list(APPEND wrapped dlsym)
  string(APPEND text "#define DLSYM_WRAPPERS")
  foreach(call ${wrapped})
    if(call MATCHES "^(MPI|nccl)")
      string(APPEND text " {\"${call}\", __wrap_${call}},")
    endif()
  endforeach()
  file(GENERATE OUTPUT ${target}.h/calls.h CONTENT "${text}\n")
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${target}.h)
  target_compile_options(${target} PRIVATE -fno-builtin)
  list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
  target_link_options(${target} PRIVATE ${wrapped})
endfunction()

test_program(fault_injection_job.c)
target_sources(fault_injection_job PRIVATE injector.c)
inject_faults(fault_injection_job memory MPI)

if(TARGET nccl_double)
  emulated_program(fault_injection_job fault_injection_job.c injector.c LIBRARIES test_support cublas_double)
  set_target_properties(emulated_fault_injection_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY ../emulated)
  inject_faults(emulated_fault_injection_job memory cuda nccl)
endif()
