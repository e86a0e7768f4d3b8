warploom_test(scheduler
  SOURCES drafts_test.cpp fake_device.cpp page_pool_test.cpp scheduler_test.cpp simulation_test.cpp
          token_filter_test.cpp
  USES scheduler)
