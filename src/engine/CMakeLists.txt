warploom_library(engine
  SOURCES engine.cpp factory.cpp loop.cpp memory_plan.cpp validation.cpp
  USES scheduler models cpu cuda)
