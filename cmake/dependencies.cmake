# Finds what the library and the launcher need, and names all that is missing in one message.

function(require what found debian conda)
  if(NOT found)
    set(missing "${missing} ${what}" PARENT_SCOPE)
    set(from_debian "${from_debian} ${debian}" PARENT_SCOPE)
    set(from_conda "${from_conda} ${conda}" PARENT_SCOPE)
  endif()
endfunction()

set(missing "")
set(from_debian "")
set(from_conda "")
if(DEFINED ENV{CONDA_PREFIX})
  list(APPEND CMAKE_SYSTEM_PREFIX_PATH $ENV{CONDA_PREFIX})
endif()

if(HALAY_KIT)
  # ./run gpu-kit puts MPICH here. FindMPI would write this folder into the programs, or take the system's MPI.
  add_library(MPI::MPI_C SHARED IMPORTED)
  set_target_properties(MPI::MPI_C PROPERTIES IMPORTED_LOCATION ${PROJECT_BINARY_DIR}/venv/lib/libmpi.so.12
                                              INTERFACE_INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/venv/include)
else()
  find_package(MPI COMPONENTS C)
  require(MPI "${MPI_C_FOUND}" "libopenmpi-dev openmpi-bin" "openmpi c-compiler")
endif()
find_path(XXHASH_INCLUDE_DIR xxhash.h)
require(xxHash "${XXHASH_INCLUDE_DIR}" libxxhash-dev xxhash)
find_path(UTHASH_INCLUDE_DIR uthash.h)
require("uthash.h (conda-forge lacks it: set UTHASH_INCLUDE_DIR to a folder with a copy)" "${UTHASH_INCLUDE_DIR}" uthash-dev "")
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
require(DLPack "${DLPACK_INCLUDE_DIR}" libdlpack-dev dlpack)
find_path(JANSSON_INCLUDE_DIR jansson.h)
find_library(JANSSON_LIBRARY jansson)
require(Jansson "${JANSSON_INCLUDE_DIR}" libjansson-dev jansson)
if(HALAY_LAUNCHER OR HALAY_TESTS)
  find_path(HWLOC_INCLUDE_DIR hwloc.h)
  find_library(HWLOC_LIBRARY hwloc)
  require(hwloc "${HWLOC_INCLUDE_DIR}" libhwloc-dev libhwloc)
  find_path(POPT_INCLUDE_DIR popt.h)
  find_library(POPT_LIBRARY popt)
  require(popt "${POPT_INCLUDE_DIR}" libpopt-dev popt)
endif()

if(missing)
  message(FATAL_ERROR "Halay cannot find:${missing}. Install with one of\n"
                      "  sudo apt-get install${from_debian}\n"
                      "  conda install -c conda-forge${from_conda}\n"
                      "or load your cluster's modules.")
endif()
include_directories(SYSTEM ${XXHASH_INCLUDE_DIR} ${UTHASH_INCLUDE_DIR} ${DLPACK_INCLUDE_DIR} ${JANSSON_INCLUDE_DIR})
