# Files that spend their time on the same headers (nlohmann, CLI11, GoogleTest) compile in batches.
# Within a batch, the names in anonymous namespaces must differ. CMake's own unity files hold
# absolute paths, which would keep ccache from sharing objects between checkouts.

# warploom_batch(TARGET FOLDER names...): FOLDER is below src/ or tests/, and names lack ".cpp".
function(warploom_batch target folder)
  if(NOT TARGET ${target})
    return()
  endif()
  string(REGEX REPLACE "^(src|tests)/" "" included "${folder}")
  set(text "")
  foreach(name IN LISTS ARGN)
    string(APPEND text "#include \"${included}/${name}.cpp\"\n")
    set_source_files_properties("${PROJECT_SOURCE_DIR}/${folder}/${name}.cpp"
      TARGET_DIRECTORY ${target} PROPERTIES HEADER_FILE_ONLY ON)
  endforeach()
  set(batch "${PROJECT_BINARY_DIR}/${folder}/${ARGV2}_batch.cpp")
  file(CONFIGURE OUTPUT "${batch}" CONTENT "${text}" @ONLY)
  target_sources(${target} PRIVATE "${batch}")
  set_source_files_properties("${batch}" TARGET_DIRECTORY ${target} PROPERTIES
    COMPILE_OPTIONS -Wno-subobject-linkage COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")
endfunction()

warploom_batch(warploom_checkpoint src/checkpoint checkpoint dense_weights hf_config json_file model_file
  safetensors safetensors_writer)
warploom_batch(warploom_models src/models compression_plan quantize)
warploom_batch(warploom_layers src/layers activations attention decoder delta draft_head experts
  feed_forward latent_attention layer_inputs mlp)
warploom_batch(warploom_models src/models llama llama_layout mistral model qwen2 qwen3 settings)
warploom_batch(warploom_models src/models families gemma gemma4 phi3 qwen3_next rope_settings)
warploom_batch(warploom_text src/text chat_prompt chat_template json_text template_functions tool_schema
  chat_grammar grammar)
warploom_batch(warploom_server src/server/anthropic answer call routes)
warploom_batch(warploom_server src/server/openai answer chat logprobs routes tokenize)
warploom_batch(warploom_server src/server/openai completions response_writer responses)
warploom_batch(warploom_server src/server/openai chat_body kv_transfer output_format shared_fields)
warploom_batch(warploom_server src/server/tgi answer call routes)
warploom_batch(warploom src/cli batch bench main options quantize role_flags run serve tgi_flags)

warploom_batch(backend_test tests/backend codes linear_test norm_test rig sample_test)
warploom_batch(checkpoint_test tests/checkpoint checkpoint_test config_test cut_test model_test)
warploom_batch(scheduler_test tests/scheduler page_pool_test scheduler_test simulation_test
  token_filter_test)
warploom_batch(text_test tests/text chat_dialect_test chat_grammar_test chat_template_test
  reply_parser_test reply_text_test)
warploom_batch(text_test tests/text grammar_test tokenizer_test)
warploom_batch(engine_test tests/engine loop_test memory_plan_test replicas_test requests_test rig
  same_bits_test validation_test)
