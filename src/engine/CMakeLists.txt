warploom_library(engine
  SOURCES crew.cpp engine.cpp factory.cpp far_cache.cpp loop.cpp mask_threads.cpp memory_plan.cpp
          orders.cpp rank.cpp replies.cpp text_engine.cpp validation.cpp
  USES scheduler models text cpu cuda)
