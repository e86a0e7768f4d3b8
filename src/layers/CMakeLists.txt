warploom_library(layers
  SOURCES activations.cpp attention.cpp decoder.cpp draft_head.cpp experts.cpp feed_forward.cpp
          latent_attention.cpp mlp.cpp model_spec.cpp packer.cpp placements.cpp rope.cpp shard.cpp
          stack.cpp
  USES checkpoint)
