warploom_test(engine
  SOURCES loop_test.cpp memory_plan_test.cpp replicas_test.cpp requests_test.cpp rig.cpp
          same_bits_test.cpp validation_test.cpp ../scheduler/fake_device.cpp
  USES engine)
