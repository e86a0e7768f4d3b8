add_compile_options(${WARPLOOM_HOT_OPTIONS})
warploom_test(backend
  SOURCES attention_test.cpp codes.cpp linear_test.cpp norm_test.cpp rig.cpp sample_test.cpp
  USES cpu cuda)
