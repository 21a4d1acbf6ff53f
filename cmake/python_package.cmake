# Copies MPICH and OpenBLAS, which pip has installed for the build, into the Python package's lib/.

find_package(Python REQUIRED COMPONENTS Interpreter)
function(list_files package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import files; print(*(f.locate().resolve() for f in files('${package}')), sep=';', end='')"
    OUTPUT_VARIABLE files RESULT_VARIABLE has_failed ERROR_QUIET)
  if(has_failed)
    message(FATAL_ERROR "The build needs the Python package ${package}; install it, or drop --no-build-isolation")
  endif()
  set(${result} ${files} PARENT_SCOPE)
endfunction()
list_files(mpich mpich_files)
list_files(scipy-openblas32 openblas_files)

# MPICH's compilers, headers and standard-ABI library are left out.
foreach(file ${mpich_files})
  if(file MATCHES "/(bin/mpiexec\\.hydra|bin/hydra_pmi_proxy|lib/libmpi\\.so\\.12|lib/mpich/([a-z]+/)?[^/]+)$")
    get_filename_component(folder ${CMAKE_MATCH_1} DIRECTORY)
    install(PROGRAMS ${file} DESTINATION lib/mpich/${folder} COMPONENT runtime)
  elseif(file MATCHES "\\.dist-info/licenses/")
    install(FILES ${file} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/mpich COMPONENT runtime)
  endif()
endforeach()

# libhalay loads OpenBLAS by its name, from its own folder.
set_property(TARGET halay APPEND PROPERTY INSTALL_RPATH $ORIGIN)
foreach(file ${openblas_files})
  if(file MATCHES "/scipy_openblas32/lib/[^/]+\\.so[.0-9]*$")
    install(PROGRAMS ${file} DESTINATION lib COMPONENT runtime)
  elseif(file MATCHES "\\.dist-info/licenses/")
    install(FILES ${file} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/openblas COMPONENT runtime)
  endif()
endforeach()
