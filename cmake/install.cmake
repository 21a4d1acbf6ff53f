# What `cmake --install` gives other builds: the libraries, their headers, and files for
# find_package(Halay) and pkg-config. The installed tree may be moved afterwards.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Halay)

install(TARGETS halay EXPORT shared LIBRARY COMPONENT runtime NAMELINK_COMPONENT Unspecified
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS halay_static EXPORT static INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/halay TYPE INCLUDE)
foreach(kind shared static)
  install(EXPORT ${kind} NAMESPACE Halay:: FILE Halay-${kind}.cmake DESTINATION ${package_folder})
endforeach()
write_basic_package_version_file(HalayConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/HalayConfig.cmake ${PROJECT_BINARY_DIR}/HalayConfigVersion.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
string(JOIN " " private_libraries ${JANSSON_LIBRARY} -pthread -ldl -lrt -lm)
configure_file(cmake/halay.pc.in halay.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/halay.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
