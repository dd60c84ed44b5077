find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)

llmc_library(data llmc_base)
target_include_directories(llmc_data SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_link_libraries(llmc_data PRIVATE ${XXHASH_LIBRARY} ${ZSTD_LIBRARY})

# The demo text: the sources of llmc/base and llmc/device, as one raw string.
file(GLOB demo_files ${PROJECT_SOURCE_DIR}/llmc/base/*.h ${PROJECT_SOURCE_DIR}/llmc/base/*.cpp
     ${PROJECT_SOURCE_DIR}/llmc/device/*.h)
set(demo_text "")
foreach(demo_file ${demo_files})
    file(READ ${demo_file} contents)
    string(APPEND demo_text "${contents}")
endforeach()
configure_file(demo_text.cpp.in demo_text.cpp @ONLY)
target_sources(llmc_data PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/demo_text.cpp)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/demo_text.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
