warploom_library(base SOURCES log.cpp)
target_link_libraries(warploom_base PUBLIC ${CMAKE_DL_LIBS})
