# Writes web_files.cpp, which holds each file of page/ as a string.
file(GLOB page_paths CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/page/*.*")
list(FILTER page_paths INCLUDE REGEX "\\.(css|html|js|svg)$")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_paths})

set(page_files "")
foreach(path IN LISTS page_paths)
  get_filename_component(name "${path}" NAME)
  file(READ "${path}" text)
  string(APPEND page_files "\nFile{\"${name}\", R\"page_file(${text})page_file\"},")
endforeach()
configure_file("${CMAKE_CURRENT_LIST_DIR}/files.cpp.in" web_files.cpp @ONLY)
