warploom_test(engine
  SOURCES loop_test.cpp memory_plan_test.cpp replicas_test.cpp requests_test.cpp rig.cpp
          same_bits_test.cpp validation_test.cpp ../scheduler/fake_device.cpp
  USES engine)
set_tests_properties(engine PROPERTIES COST 1000)  # Seconds, so that it starts first.

add_executable(draft_probe draft_probe.cpp)
target_link_libraries(draft_probe PRIVATE warploom_engine)
add_dependencies(warploom_tests draft_probe)
