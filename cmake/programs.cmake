# The programs, which see only the library's public headers.

find_package(BLAS REQUIRED)
find_package(ZLIB REQUIRED)
find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas REQUIRED)

add_library(halay_cli OBJECT cli/flags.c cli/outcome.c cli/text_file.c)

add_executable(halay-minimal examples/minimal.c)
target_link_libraries(halay-minimal PRIVATE halay_static)

file(GLOB sources CONFIGURE_DEPENDS examples/train/*.c)
add_executable(halay-train ${sources})
target_include_directories(halay-train SYSTEM PRIVATE ${CBLAS_INCLUDE_DIR})
target_link_libraries(halay-train PRIVATE halay halay_cli BLAS::BLAS ZLIB::ZLIB ${CMAKE_DL_LIBS} m)

file(GLOB sources CONFIGURE_DEPENDS bench/*.c)
add_executable(halay-bench ${sources})
target_link_libraries(halay-bench PRIVATE halay halay_cli MPI::MPI_C m)
# This baseline has no bits to keep, so the compiler may do all it can with it.
set_source_files_properties(bench/flat_loop_contender.c PROPERTIES COMPILE_OPTIONS
  "-fassociative-math;-fno-signed-zeros;-fno-trapping-math;-ffp-contract=fast")

set_target_properties(halay-train halay-bench PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS halay-train halay-bench)
