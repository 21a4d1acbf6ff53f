# libhalay.so and libhalay.a, from one set of objects.

set(library_sources "")
foreach(layer core kernels/cpu collectives runtime callbacks)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.c)
  list(APPEND library_sources ${sources})
endforeach()
add_library(halay_objects OBJECT ${library_sources})
target_link_libraries(halay_objects PUBLIC MPI::MPI_C Threads::Threads m)
set(HALAY_OBJECTS $<TARGET_OBJECTS:halay_objects>)

# loops.c is among the sources above as the plain reference, and is built again for each vector set.
function(halay_vector_kernels name)
  string(TOUPPER ${name} upper)
  add_library(halay_${name} OBJECT kernels/cpu/loops.c)
  target_compile_definitions(halay_${name} PRIVATE BUILD_${upper})
  target_compile_options(halay_${name} PRIVATE ${ARGN})
  set(HALAY_OBJECTS ${HALAY_OBJECTS} $<TARGET_OBJECTS:halay_${name}> PARENT_SCOPE)
endfunction()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  halay_vector_kernels(avx2 -mavx2 -mfma -mf16c)
  halay_vector_kernels(avx512 -mavx512f -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  halay_vector_kernels(neon)
endif()

add_library(halay SHARED ${HALAY_OBJECTS})
# The exit handler that finalizes MPI must not run early, at a dlclose.
target_link_options(halay PRIVATE LINKER:-z,nodelete)

# Hidden visibility means nothing in an archive, so the objects are joined into one and its internal
# names made local. They then cannot clash with a program's own.
set(joined ${PROJECT_BINARY_DIR}/halay.o)
add_custom_command(
  OUTPUT ${joined}
  COMMAND ${CMAKE_LINKER} -r -o ${joined} ${HALAY_OBJECTS}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${joined}
  DEPENDS ${HALAY_OBJECTS} halay
  COMMAND_EXPAND_LISTS)
add_library(halay_static STATIC ${joined})
set_target_properties(halay_static PROPERTIES OUTPUT_NAME halay LINKER_LANGUAGE C)

foreach(library halay halay_static)
  target_include_directories(${library} INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${library} PRIVATE MPI::MPI_C Threads::Threads m)
endforeach()

install(TARGETS halay halay_static)
install(DIRECTORY include/halay TYPE INCLUDE)
