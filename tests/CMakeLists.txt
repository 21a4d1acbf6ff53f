find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# Every test runs in this environment. The tests in programs/ read it from a file.
set(environment
  OMPI_ALLOW_RUN_AS_ROOT=1
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1
  PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_odls_base_sigkill_timeout=0
  # Two jobs run at once, and must neither spin nor crowd onto the first cores.
  OMPI_MCA_mpi_yield_when_idle=1
  OMPI_MCA_hwloc_base_binding_policy=none
  # With the components named, Open MPI does not search for network cards at each start.
  OMPI_MCA_pml=ob1
  OMPI_MCA_btl=^openib,ofi,uct
  # With intercept_tls_get_addr, the sanitizer guesses the bounds of a loaded library's thread-local memory,
  # and LeakSanitizer crashes when the guess is wrong. Without the option it finds that memory on the heap.
  ASAN_OPTIONS=fast_unwind_on_malloc=0:intercept_tls_get_addr=0
  "LSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp':print_suppressions=0"
  # Open MPI's copies would count as races, since the sanitizer cannot see its atomics.
  "TSAN_OPTIONS=suppressions='${CMAKE_CURRENT_SOURCE_DIR}/threads.supp':halt_on_error=1:ignore_interceptors_accesses=1")
list(JOIN environment "\n" lines)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/environment "${lines}\n")

# test_support holds the library's object files, so that tests can call internal functions.
file(GLOB sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${sources} ${HALAY_HOST_OBJECTS})
# tensors.c includes the tests' globals first, and parameters in the library's headers have the same names.
set_source_files_properties(support/tensors.c PROPERTIES COMPILE_OPTIONS -Wno-shadow)
target_compile_definitions(test_support PRIVATE PROJECT_ROOT="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC PkgConfig::cmocka MPI::MPI_C ${HALAY_SYSTEM_LIBRARIES})

target_link_options(test_support INTERFACE LINKER:--wrap=comm_is_relayed,--wrap=mpi_split_by_host)

function(test_program source)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source} ${HALAY_DEVICE_CODE})
  target_link_libraries(${name} PRIVATE test_support ${HALAY_CUDA_RUNTIME})
endfunction()

function(register name labels)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" LABELS "${labels}" TIMEOUT 300
                                          SKIP_RETURN_CODE 77)
endfunction()

function(register_on_ranks name ranks labels program)
  if(ranks EQUAL 3)
    list(APPEND labels quick)
  endif()
  register(${name}.${ranks} "${labels}" ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
           $<TARGET_FILE:${program}> ${ARGN})
endfunction()

function(register_skip name reason)
  register(${name} "" sh -c "echo 'skipped: ${reason}' && exit 77")
endfunction()

foreach(name algorithms reduce kernels matrices plan)
  test_program(unit/test_${name}.c)
  register(${name} quick test_${name})
endforeach()
target_link_options(test_matrices PRIVATE LINKER:--wrap=dlopen)

foreach(name arguments borrowed broadcast callbacks checkpoints embedding metrics mismatch misuse named non_finite
             outfeed precision log_writers reference_callbacks reference_optimizers reference_training resuming
             same_bits sampler step uneven)
  file(GLOB_RECURSE source ranks/test_${name}.c)
  test_program(${source})
  foreach(ranks RANGE 1 4)
    string(REGEX MATCH "^reference" labels ${name})
    if(ranks GREATER 1 OR NOT name MATCHES "mismatch|uneven")
      register_on_ranks(${name} ${ranks} "${labels}" test_${name})
    endif()
  endforeach()
endforeach()
target_link_options(test_step PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=posix_memalign)

test_program(ranks/files/test_folder_model.c)
target_link_options(test_folder_model PRIVATE LINKER:--wrap=file_write,--wrap=rename,--wrap=unlinkat,--wrap=nanosleep)
register_on_ranks(folder_model 3 "" test_folder_model)
test_program(ranks/files/test_network_folder.c)
target_link_options(test_network_folder PRIVATE
                    LINKER:--wrap=access,--wrap=stat,--wrap=open,--wrap=mkdir,--wrap=flock,--wrap=mpi_allows_threads)
register_on_ranks(network_folder 2 "" test_network_folder)
foreach(name patterns_and_messages weights)
  file(GLOB_RECURSE source ranks/test_${name}.c)
  test_program(${source})
  register_on_ranks(${name} 3 "" test_${name})
endforeach()
test_program(ranks/test_growth.c)
target_link_options(test_growth PRIVATE LINKER:--wrap=process_set_is_idle,--wrap=shape_text
                    LINKER:--wrap=param_bytes,--wrap=hash_bytes,--wrap=plan_assign_norm_indices
                    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
register_on_ranks(growth 2 "" test_growth)
test_program(unit/test_settings.c)
register(settings quick test_settings)

test_program(ranks/test_stress.c)
set(stress_rounds 12)
if(HALAY_SANITIZE STREQUAL thread)
  set(stress_rounds 4)
endif()
foreach(ranks RANGE 2 5)
  register_on_ranks(stress ${ranks} "" test_stress cpu ${stress_rounds})
endforeach()

# Runs a program on the simulated hosts of support/fake_hosts.c. The program and its arguments follow `hosts`.
function(register_on_hosts name hosts)
  string(LENGTH ${hosts} ranks)
  register_on_ranks(${name}.${hosts} ${ranks} hosts ${ARGN})
  set_property(TEST ${name}.${hosts}.${ranks} APPEND PROPERTY ENVIRONMENT TEST_HOSTS=${hosts})
  if(NOT name STREQUAL scaling)
    set_property(TEST ${name}.${hosts}.${ranks} APPEND PROPERTY ENVIRONMENT TEST_RELAYS=1)
  endif()
endfunction()

test_program(ranks/test_scaling.c)
foreach(hosts ab aabb aaab aabbccdd aaaaabbbccd aaaabbbbccccdddd aaaabbbbccccddddeeeeffffgggghhhh)
  register_on_hosts(scaling ${hosts} test_scaling)
endforeach()
test_program(ranks/test_strategies.c)
target_link_options(test_strategies PRIVATE LINKER:--wrap=machine_memory_bytes)
foreach(hosts ab aabb abaab)
  register_on_hosts(strategies ${hosts} test_strategies)
endforeach()
register_on_hosts(stress abaca test_stress cpu 4)
foreach(name borrowed checkpoints mismatch named non_finite outfeed precision reference_optimizers uneven)
  register_on_hosts(${name} abbb test_${name})
endforeach()

test_program(ranks/test_muon.c)
foreach(ranks RANGE 1 3)
  register_on_ranks(muon ${ranks} "" test_muon)
endforeach()
register_on_hosts(muon abbb test_muon)

test_program(ranks/test_endurance.c)
if(HALAY_SANITIZE)
  register_skip(endurance "the sanitizers hold on to freed memory")
else()
  register_on_ranks(endurance 2 "" test_endurance)
  register_on_hosts(endurance ab test_endurance)
endif()

test_program(programs/jobs/faulty_job.c)
test_program(programs/jobs/file_job.c)
test_program(programs/jobs/named_job.c)
test_program(programs/jobs/phased_job.c)
set(phases engine_begin_exclusive_call step_header_exchange cpu_pass_run comm_allgather_ragged bucket_reduce
           bucket_allgather op_resources_get)
list(TRANSFORM phases PREPEND LINKER:--wrap=)
target_link_options(phased_job PRIVATE ${phases})
test_program(unit/kernel_digests.c)

test_program(fuzz/fuzz_readers.c)
target_sources(fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR}/examples/train/idx.c)
target_link_libraries(fuzz_readers PRIVATE halay_cli ZLIB::ZLIB)
if(HALAY_SANITIZE MATCHES fuzzer)
  target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
else()
  target_sources(fuzz_readers PRIVATE fuzz/replay.c)
  file(GLOB inputs CONFIGURE_DEPENDS fuzz/inputs/*)
  register(fuzzed_inputs quick fuzz_readers ${inputs})
endif()

if(HALAY_HAS_CUDA)
  add_subdirectory(gpu)
else()
  register_skip(gpu "this build has no CUDA toolkit")
endif()

# Fault injection cannot be combined with the sanitizers, because both replace malloc.
if(NOT HALAY_SANITIZE)
  add_subdirectory(faults)
endif()

# The NEON kernels are cross-compiled, to be run under qemu-user.
find_program(AARCH64_CC aarch64-linux-gnu-gcc)
if(AARCH64_CC AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  set(compile ${AARCH64_CC} -std=c11 -O3 ${HALAY_MATH_FLAGS} -Wall -Wextra $<$<BOOL:${HALAY_WERROR}>:-Werror>
              -D_GNU_SOURCE -I. -Iinclude)
  set(neon ${CMAKE_CURRENT_BINARY_DIR}/neon.o)
  set(program ${CMAKE_CURRENT_BINARY_DIR}/kernel_digests_aarch64)
  add_custom_command(
    OUTPUT ${program}
    COMMAND ${compile} -DBUILD_NEON -c kernels/cpu/loops.c -o ${neon}
    COMMAND ${compile} -static -o ${program} ${neon} kernels/cpu/backend.c kernels/cpu/loops.c
            core/os/environment.c core/device/host_allocator.c core/log.c core/names.c core/os/pages.c core/settings.c core/status.c
            core/os/thread_pool.c tests/support/one_tensor.c tests/support/kernel_case.c
            tests/unit/kernel_digests.c -lm -pthread
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    DEPENDS kernel_digests ${PROJECT_SOURCE_DIR}/kernels/cpu/simd_neon.h
    COMMAND_EXPAND_LISTS)
  add_custom_target(aarch64_kernels ALL DEPENDS ${program})
endif()
