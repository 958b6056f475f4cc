# The header-only libraries: the system's, those that `make headers` has put by, or a pinned release.
include(FetchContent)

function(find_header variable header name repository tag folder)
  find_path(${variable} ${header} PATHS "${PROJECT_SOURCE_DIR}/.headers")
  if(NOT ${variable})
    # SOURCE_SUBDIR names no folder, so that the library's own build is left out.
    FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(${name})
    set(${variable} "${${name}_SOURCE_DIR}/${folder}" PARENT_SCOPE)
  endif()
endfunction()

find_header(ALIQUOT_JSON_INCLUDE nlohmann/json.hpp json https://github.com/nlohmann/json v3.11.3 include)
find_header(ALIQUOT_XXHASH_INCLUDE xxhash.h xxhash https://github.com/Cyan4973/xxHash v0.8.2 .)
