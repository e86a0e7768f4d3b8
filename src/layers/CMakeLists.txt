warploom_library(layers
  SOURCES activations.cpp attention.cpp decoder.cpp delta.cpp draft_head.cpp experts.cpp
          feed_forward.cpp latent_attention.cpp layer_inputs.cpp mlp.cpp model_spec.cpp packer.cpp
          placements.cpp rope.cpp shard.cpp stack.cpp
  USES checkpoint)
