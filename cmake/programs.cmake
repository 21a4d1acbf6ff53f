# The programs, which see only the library's public headers. Each is an object library first, so that
# the tests can also link it to an emulated GPU.

find_package(BLAS REQUIRED)
find_package(ZLIB REQUIRED)
find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas REQUIRED)
include_directories(SYSTEM ${CBLAS_INCLUDE_DIR})

add_executable(halay-minimal examples/minimal.c)
target_link_libraries(halay-minimal PRIVATE halay_static)

add_executable(halay-resume examples/resume.c)
target_link_libraries(halay-resume PRIVATE halay)

add_executable(halay-embed examples/embed.c)
target_link_libraries(halay-embed PRIVATE halay MPI::MPI_C)

file(GLOB sources CONFIGURE_DEPENDS examples/train/*.c)
add_library(train_objects OBJECT ${sources})
target_link_libraries(train_objects PUBLIC halay_cli BLAS::BLAS ZLIB::ZLIB ${CMAKE_DL_LIBS} m)
add_executable(halay-train)
target_link_libraries(halay-train PRIVATE train_objects halay ${HALAY_CUDA_RUNTIME})

file(GLOB sources CONFIGURE_DEPENDS bench/*.c)
add_library(bench_objects OBJECT ${sources})
target_link_libraries(bench_objects PUBLIC halay_cli MPI::MPI_C ${CMAKE_DL_LIBS} m)
add_executable(halay-bench)
target_link_libraries(halay-bench PRIVATE bench_objects halay ${HALAY_CUDA_RUNTIME})
# This baseline has no bits to keep, so the compiler may do all it can with it.
set_source_files_properties(bench/flat_loop_contender.c PROPERTIES COMPILE_OPTIONS
  "-fassociative-math;-fno-signed-zeros;-fno-trapping-math;-ffp-contract=fast")

set_target_properties(halay-train halay-bench PROPERTIES
  LINKER_LANGUAGE C INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
if(HALAY_HAS_CUDA)
  target_compile_definitions(bench_objects PRIVATE HAS_CUDA)
endif()
if(HALAY_HAS_CUDA AND TARGET CUDA::cublas)
  target_compile_definitions(train_objects PRIVATE HAS_CUBLAS)
  target_sources(halay-train PRIVATE examples/train/gpu_kernels.cu)
  # Where to look for cuBLAS at run time.
  get_filename_component(cublas_folder ${CUDA_cublas_LIBRARY} DIRECTORY)
  set_property(TARGET halay-train APPEND PROPERTY BUILD_RPATH ${cublas_folder})
  set_property(TARGET halay-train APPEND PROPERTY INSTALL_RPATH ${cublas_folder})
endif()
install(TARGETS halay-train halay-bench)
