# The programs that test and time the CUDA kernels with no MPI and no test library.

set(here ${CMAKE_CURRENT_LIST_DIR})
add_library(kernel_check_objects OBJECT ${here}/kernel_check.c ${here}/../support/one_tensor.c
                                        ${here}/../support/kernel_case.c)
add_library(kernel_speed_objects OBJECT ${here}/kernel_speed.c)
foreach(name kernel_check kernel_speed)
  add_executable(${name} ${HALAY_KERNEL_OBJECTS} ${HALAY_DEVICE_CODE})
  target_link_libraries(${name} PRIVATE ${name}_objects ${HALAY_CUDA_RUNTIME} Threads::Threads ${CMAKE_DL_LIBS} m)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()
