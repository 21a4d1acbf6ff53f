# Copies MPICH, which pip has installed for the build, into the Python package's lib/mpich/.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "from importlib.metadata import files; print(*(f.locate().resolve() for f in files('mpich')), sep=';', end='')"
  OUTPUT_VARIABLE mpich_files RESULT_VARIABLE has_failed ERROR_QUIET)
if(has_failed)
  message(FATAL_ERROR "The build needs the Python package mpich; install it, or drop --no-build-isolation")
endif()

# MPICH's compilers, headers and standard-ABI library are left out.
foreach(file ${mpich_files})
  if(file MATCHES "/(bin/mpiexec\\.hydra|bin/hydra_pmi_proxy|lib/libmpi\\.so\\.12|lib/mpich/([a-z]+/)?[^/]+)$")
    get_filename_component(folder ${CMAKE_MATCH_1} DIRECTORY)
    install(PROGRAMS ${file} DESTINATION lib/mpich/${folder} COMPONENT runtime)
  elseif(file MATCHES "\\.dist-info/licenses/")
    install(FILES ${file} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/mpich COMPONENT runtime)
  endif()
endforeach()
