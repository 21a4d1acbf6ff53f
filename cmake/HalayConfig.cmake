# find_package(Halay) gives Halay::halay. COMPONENTS static adds Halay::halay_static.

include(${CMAKE_CURRENT_LIST_DIR}/Halay-shared.cmake)
if("static" IN_LIST Halay_FIND_COMPONENTS)
  # CMake links a static C library only with a C compiler, which a C++ project may not have asked for.
  if(NOT CMAKE_C_COMPILER_LOADED)
    enable_language(C)
  endif()
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  include(${CMAKE_CURRENT_LIST_DIR}/Halay-static.cmake)
  set(Halay_static_FOUND TRUE)
endif()

foreach(Halay_component ${Halay_FIND_COMPONENTS})
  if(Halay_FIND_REQUIRED_${Halay_component} AND NOT Halay_${Halay_component}_FOUND)
    set(Halay_FOUND FALSE)
    set(Halay_NOT_FOUND_MESSAGE "Halay has no component '${Halay_component}', only 'static'")
  endif()
endforeach()
