cmake_minimum_required(VERSION 3.13)
project(user C)

find_package(ibal 1.0 REQUIRED)

add_executable(main main.c exchange.c)
target_link_libraries(main ibal::ibal)

add_executable(core core.c)
target_link_libraries(core ibal::core)

# The same program, found the other way.
find_package(PkgConfig REQUIRED)
pkg_check_modules(IBAL REQUIRED IMPORTED_TARGET ibal>=1.0)

add_executable(by_pkg_config main.c exchange.c)
target_link_libraries(by_pkg_config PkgConfig::IBAL)
