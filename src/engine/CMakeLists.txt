warploom_library(engine
  SOURCES crew.cpp drafter.cpp engine.cpp factory.cpp far_cache.cpp inspection.cpp loop.cpp
          mask_threads.cpp memory_plan.cpp model_folders.cpp option_checks.cpp orders.cpp
          page_mover.cpp rank.cpp replies.cpp steward.cpp text_engine.cpp upkeep.cpp validation.cpp
  USES scheduler models text cpu cuda)
