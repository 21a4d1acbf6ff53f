# The programs see only the library's public headers. halay-train and halay-bench are built from
# object libraries, so that the tests can also link their code to an emulated GPU.

find_package(BLAS REQUIRED)
find_package(ZLIB REQUIRED)
find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas REQUIRED)
include_directories(SYSTEM ${CBLAS_INCLUDE_DIR})

function(add_example name)
  add_executable(halay_example_${name} examples/${name}.c)
  target_link_libraries(halay_example_${name} PRIVATE ${ARGN})
  set_target_properties(halay_example_${name} PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endfunction()
add_example(minimal halay_static)
add_example(resume halay)
add_example(embed halay MPI::MPI_C)
add_example(own_launcher halay Threads::Threads)

file(GLOB sources CONFIGURE_DEPENDS examples/train/*.c)
add_library(train_objects OBJECT ${sources})
target_link_libraries(train_objects PUBLIC halay_cli BLAS::BLAS ZLIB::ZLIB ${CMAKE_DL_LIBS} m)
add_executable(halay-train)
target_link_libraries(halay-train PRIVATE train_objects halay ${HALAY_CUDA_RUNTIME})

file(GLOB sources CONFIGURE_DEPENDS bench/c/*.c)
add_library(bench_objects OBJECT ${sources})
target_link_libraries(bench_objects PUBLIC halay_cli MPI::MPI_C ${CMAKE_DL_LIBS} m)
add_executable(halay-bench)
target_link_libraries(halay-bench PRIVATE bench_objects halay ${HALAY_CUDA_RUNTIME})
# This baseline need not round as Halay does, so the compiler may reorder and fuse its arithmetic.
set_source_files_properties(bench/c/flat_loop.c PROPERTIES COMPILE_OPTIONS
  "-fassociative-math;-fno-signed-zeros;-fno-trapping-math;-ffp-contract=fast")

set_target_properties(halay-train halay-bench PROPERTIES
  LINKER_LANGUAGE C INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
if(HALAY_HAS_CUDA)
  target_compile_definitions(bench_objects PRIVATE HAS_CUDA)
endif()
if(HALAY_HAS_CUDA AND TARGET CUDA::cublas)
  target_compile_definitions(train_objects PRIVATE HAS_CUBLAS)
  target_sources(halay-train PRIVATE examples/train/gpu_kernels.cu)
  # halay-train loads cuBLAS with dlopen, which searches the RPATH.
  get_filename_component(cublas_folder ${CUDA_cublas_LIBRARY} DIRECTORY)
  set_property(TARGET halay-train APPEND PROPERTY BUILD_RPATH ${cublas_folder})
  set_property(TARGET halay-train APPEND PROPERTY INSTALL_RPATH ${cublas_folder})
endif()
install(TARGETS halay-train halay-bench)
install(DIRECTORY bench/workloads DESTINATION ${CMAKE_INSTALL_DATADIR}/halay)
