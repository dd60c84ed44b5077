# Gloo is optional: without it CPU ranks must share a host. CUDA needs none.
find_package(Gloo CONFIG QUIET)
if(Gloo_FOUND)
    message(STATUS "Gloo: ${Gloo_DIR}")
else()
    message(STATUS "Gloo: not found, so CPU ranks must share one host (Debian and Ubuntu: libgloo-dev)")
endif()

function(llmc_add_collectives target)
    file(GLOB links CONFIGURE_DEPENDS links/*.cpp)
    target_sources(${target} PRIVATE ${links})
    set_source_files_properties(links/link.cpp PROPERTIES COMPILE_OPTIONS -O3)  # to vectorise the sums
    if(Gloo_FOUND)
        target_link_libraries(${target} PRIVATE gloo)
        target_compile_definitions(${target} PRIVATE LLMC_GLOO)
    endif()
endfunction()
