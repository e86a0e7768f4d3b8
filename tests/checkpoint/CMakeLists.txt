warploom_test(checkpoint
  SOURCES checkpoint_test.cpp config_test.cpp cut_test.cpp experts_test.cpp float8_test.cpp model_test.cpp
          integer_test.cpp stacked_test.cpp
  USES models)
