"""Tiny checkpoints of Gemma, Phi and Qwen's hybrids, at head sizes that every back end runs."""

import copy

from .checkpoints import heads, rope, write_tiny

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _long_rope(pairs, original, **settings):
    factors = {
        "short_factor": [1 + i / pairs for i in range(pairs)],
        "long_factor": [1 + i / 4 for i in range(pairs)],
    }
    return {
        **rope("longrope", 1e4, **factors, **settings),
        "original_max_position_embeddings": original,
        "pad_token_id": 0,
    }


def _gemma3_rope(factor):
    full = {"rope_type": "linear", "rope_theta": 5e5, "factor": factor}
    return {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": 300}}}


def _delta(key_heads, value_heads):
    return {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}


_GEMMA4 = {"sliding_window": 48, "final_logit_softcapping": 4.0, "vocab_size_per_layer_input": 1003}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 72,
}

CASES = {
    "gemma2-caps-old": {
        **heads(4, 2, 256),
        "sliding_window": 100,
        "query_pre_attn_scalar": 144,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "old_config": True,
    },
    "gemma3_text-old": {
        **heads(4, 1, 256),
        **_gemma3_rope(8.0),
        "hidden_size": 168,  # Its root is far from a value of BF16.
        "num_hidden_layers": 3,
        "sliding_window": 40,
        "layer_types": [SLIDING, FULL, SLIDING],
        "old_config": True,
    },
    "gemma3-multimodal-sharded": {
        **heads(4, 2, 128),
        **_gemma3_rope(2.0),
        "sliding_window": 70,
        "layer_types": [SLIDING, FULL],
        "sharded": True,
    },
    "gemma4-multimodal-shared-keys": {
        **heads(4, 1, 256),
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
    },
    "gemma4_text-experts": {
        **heads(8, 4, 256),
        **_GEMMA4,
        "layer_types": [SLIDING, FULL],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "mistral3-multimodal": {"model_type": "mistral", "sliding_window": None},
    "phi3-mini-window-old": {
        **heads(2, 2, 96),
        **_long_rope(48, original=64),
        "hidden_size": 192,
        "sliding_window": 150,
        "old_config": True,
    },
    "phi3-partial-tied": {
        **heads(3, 1, 128),
        **_long_rope(48, original=64, partial_rotary_factor=0.75),
        "hidden_size": 384,
        "tie_word_embeddings": True,
    },
    "qwen3_next-dense-between-old": {
        **heads(4, 2, 256),
        **_delta(2, 4),
        **_QWEN_EXPERTS,
        "num_hidden_layers": 4,
        "mlp_only_layers": [1],
        "old_config": True,
    },
    "qwen3_5-multimodal": {
        **heads(6, 2, 256),
        **_delta(2, 6),
        "num_hidden_layers": 4,
        "layer_types": [LINEAR, FULL, LINEAR, FULL],
    },
    "qwen3_5_moe-multimodal-sharded": {
        **heads(4, 1, 256),
        **_delta(2, 2),
        **_QWEN_EXPERTS,
        "layer_types": [LINEAR, FULL],
        "sharded": True,
    },
}


def write_family(folder, case, *, every_expert=False, **changes):
    """With `every_expert`, each token takes all, so that no near tie in a router decides."""
    settings = copy.deepcopy(CASES[case]) | changes
    for key in ("num_experts_per_tok", "top_k_experts"):
        if every_expert and key in settings:
            settings[key] = settings["num_experts"]
    return write_tiny(folder, case.split("-")[0], **settings)
