warploom_test(scheduler
  SOURCES fake_device.cpp page_pool_test.cpp scheduler_test.cpp simulation_test.cpp
          token_filter_test.cpp
  USES scheduler)
