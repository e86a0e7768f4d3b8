warploom_library(comm SOURCES group.cpp mesh.cpp mpi_link.cpp USES base)
