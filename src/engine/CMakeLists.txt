warploom_library(engine
  SOURCES engine.cpp factory.cpp loop.cpp mask_threads.cpp memory_plan.cpp replies.cpp text_engine.cpp
          validation.cpp
  USES scheduler models text cpu cuda)
