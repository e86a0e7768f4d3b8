warploom_test(scheduler
  SOURCES drafts_test.cpp fake_device.cpp page_pool_test.cpp scheduler_test.cpp simulation_test.cpp
          states_test.cpp token_filter_test.cpp
  USES scheduler)
target_compile_options(scheduler_test PRIVATE ${WARPLOOM_HOT_OPTIONS})
