warploom_library(scheduler
  SOURCES drafts.cpp follower.cpp handover.cpp host_tier.cpp ngram_drafter.cpp page_forecast.cpp
          replicas.cpp scheduler.cpp sequence.cpp states.cpp token_filter.cpp
  USES cache)
target_compile_options(warploom_scheduler PRIVATE ${WARPLOOM_HOT_OPTIONS})
