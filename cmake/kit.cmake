# The target `kit`, and the install component of that name: the binaries of the GPU kit, to which
# tools/kit/assemble.py adds the rest.

if(NOT HALAY_HAS_CUDA OR NOT TARGET CUDA::cublas)
  message(FATAL_ERROR "The GPU kit needs the CUDA toolkit, version 12 or later, with cuBLAS")
endif()
find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
target_compile_options(halay_device_code PRIVATE -Xfatbin=-compress-all)

# The tests reach inside the library. To save space they share one copy of it, with every name exported.
set_target_properties(halay_objects halay_kernels PROPERTIES C_VISIBILITY_PRESET default)
file(GLOB sources CONFIGURE_DEPENDS tests/support/*.c)
list(FILTER sources EXCLUDE REGEX "fake_hosts.c$")
add_library(test_support SHARED ${sources} ${HALAY_OBJECTS})
set_target_properties(test_support PROPERTIES C_VISIBILITY_PRESET default LINKER_LANGUAGE C)
set_source_files_properties(tests/support/tensors.c PROPERTIES COMPILE_OPTIONS -Wno-shadow)
# The kit's check names the folder of the reference cases.
target_compile_definitions(test_support PRIVATE PROJECT_ROOT=".")
target_link_libraries(test_support PUBLIC PkgConfig::cmocka MPI::MPI_C ${HALAY_SYSTEM_LIBRARIES} PRIVATE ${HALAY_CUDA_RUNTIME})

set(kit_tests "")
foreach(source gpu/kernel_check gpu/kernel_speed gpu/test_gpu_step unit/test_kernels ranks/files/test_checkpoints
               ranks/test_named ranks/test_non_finite ranks/test_outfeed ranks/test_precision
               ranks/test_reference_optimizers ranks/test_reference_training ranks/test_stress
               ranks/test_borrowed ranks/test_muon)
  get_filename_component(name ${source} NAME)
  add_executable(${name} tests/${source}.c)
  target_link_libraries(${name} PRIVATE test_support)
  list(APPEND kit_tests ${name})
endforeach()
target_sources(test_gpu_step PRIVATE tests/gpu/random_run.c)

# The kit has no symbolic links, so libhalay lies where the Python package looks for it. An RPATH,
# unlike a RUNPATH, wins over the node's own MPI on LD_LIBRARY_PATH.
set(kit_programs halay-bench halay-train halayrun)
set(kit_targets halay test_support ${kit_programs} ${kit_tests})
set_target_properties(${kit_targets} PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF LINK_FLAGS -Wl,--disable-new-dtags
                                                INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../python/halay/lib")
set_target_properties(halay PROPERTIES INSTALL_RPATH "$ORIGIN/../../../lib")
install(TARGETS halay LIBRARY DESTINATION python/halay/lib COMPONENT kit NAMELINK_SKIP)
install(TARGETS test_support DESTINATION lib COMPONENT kit)
install(TARGETS ${kit_programs} DESTINATION bin COMPONENT kit)
install(TARGETS ${kit_tests} DESTINATION tests COMPONENT kit)
add_custom_target(kit DEPENDS ${kit_targets})

string(JOIN " " architectures ${CMAKE_CUDA_ARCHITECTURES})
file(WRITE ${PROJECT_BINARY_DIR}/build.json "{\"version\": \"${PROJECT_VERSION}\", "
     "\"cuda\": \"${CUDAToolkit_VERSION}\", \"architectures\": \"${architectures}\"}\n")
