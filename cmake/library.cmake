# libhalay.so and libhalay.a, from one set of objects.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS collectives/*.c runtime/*.c callbacks/*.c)
add_library(halay_objects OBJECT core/containers/hash.c core/json.c ${sources})
set_source_files_properties(collectives/mpi/search.c PROPERTIES
                            COMPILE_DEFINITIONS BUILD_MPI_LIBRARY="${HALAY_MPI_LIBRARY}")
set(HALAY_HOST_OBJECTS $<TARGET_OBJECTS:halay_objects> ${HALAY_KERNEL_OBJECTS})
set(HALAY_OBJECTS ${HALAY_HOST_OBJECTS} ${HALAY_DEVICE_CODE})
set(HALAY_SYSTEM_LIBRARIES ${JANSSON_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} rt m)

add_library(halay SHARED ${HALAY_OBJECTS})
target_link_libraries(halay PRIVATE ${HALAY_CUDA_RUNTIME})
# Releases only add to the interface, so SOVERSION never changes.
set_target_properties(halay PROPERTIES LINKER_LANGUAGE C SOVERSION 0
                                       LINK_DEPENDS ${PROJECT_SOURCE_DIR}/abi/halay.map)
target_link_options(halay PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/abi/halay.map)
# The exit handler that finalizes MPI must not run early, at a dlclose.
target_link_options(halay PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL)

# Hidden visibility means nothing in an archive, so the objects and the CUDA runtime are joined into
# one, and all but the public names made local. Internal names then cannot clash with a program's own.
set(joined ${PROJECT_BINARY_DIR}/halay.o)
if(HALAY_HAS_CUDA)
  set(runtime --force-group-allocation $<TARGET_FILE:${HALAY_CUDA_RUNTIME}>)
endif()
add_custom_command(
  OUTPUT ${joined}
  COMMAND ${CMAKE_LINKER} -r -o ${joined} ${HALAY_OBJECTS} ${runtime}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=halay_* ${joined}
  DEPENDS ${HALAY_OBJECTS} halay
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(halay_static STATIC ${joined})
set_target_properties(halay_static PROPERTIES OUTPUT_NAME halay LINKER_LANGUAGE C)

foreach(library halay halay_static)
  add_library(Halay::${library} ALIAS ${library})
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE ${HALAY_SYSTEM_LIBRARIES})
endforeach()
