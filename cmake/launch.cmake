# halayrun links the library to run --doctor and --check-build.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS launch/*.c)
add_executable(halayrun ${sources} core/halayrun_protocol.c core/os/processes.c core/os/tcp.c)
set_source_files_properties(launch/mpirun/mpirun.c PROPERTIES COMPILE_DEFINITIONS BUILD_MPIRUN="${HALAY_MPIRUN}")
target_include_directories(halayrun SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR} ${POPT_INCLUDE_DIR})
target_link_libraries(halayrun PRIVATE halay_cli halay ${HWLOC_LIBRARY} ${POPT_LIBRARY} ${CMAKE_DL_LIBS} m)
set_target_properties(halayrun PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS halayrun COMPONENT runtime)

if(HALAY_TESTS)
  add_library(cuda_driver_double SHARED tests/doubles/cuda_driver.c)
  set_target_properties(cuda_driver_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1
    C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/driver)
endif()
