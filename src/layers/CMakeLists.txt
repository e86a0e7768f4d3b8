warploom_library(layers
  SOURCES activations.cpp attention.cpp decoder.cpp experts.cpp feed_forward.cpp
          latent_attention.cpp mlp.cpp model_spec.cpp packer.cpp rope.cpp shard.cpp
  USES checkpoint)
