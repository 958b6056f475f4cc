# The templates of torch and GoogleTest take longer to compile than one of our files, so a folder's
# files are compiled as one. Sources are named from the project's root. UNITY_BUILD would write
# absolute paths, which keep ccache from hitting in another checkout.
function(aliquot_add_by_folder target)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    list(APPEND folders "${folder}")
    string(APPEND "lines_${folder}" "#include \"${source}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/joined/${folder}.cpp" CONTENT "${lines_${folder}}" @ONLY)
    target_sources(${target} PRIVATE "${PROJECT_BINARY_DIR}/joined/${folder}.cpp")
  endforeach()
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(${target} PRIVATE -Wno-subobject-linkage)
endfunction()
