add_compile_options(${WARPLOOM_HOT_OPTIONS})
warploom_test(backend
  SOURCES attention_test.cpp codes.cpp delta_runner.cpp delta_test.cpp experts_layer.cpp
          experts_test.cpp integer_test.cpp latent_runner.cpp latent_test.cpp linear_test.cpp
          norm_test.cpp peers_test.cpp products.cpp ranks_rig.cpp rig.cpp route_test.cpp routing.cpp
          sample_test.cpp
  USES cpu cuda)
set_tests_properties(backend PROPERTIES COST 1000)  # Seconds, so that it starts first.
if(WARPLOOM_CUDA)
  target_sources(backend_test PRIVATE item_dealer_test.cpp overlap_test.cpp)
  target_link_libraries(backend_test PRIVATE warploom_checkpoint warploom_cuda_internals)
endif()
