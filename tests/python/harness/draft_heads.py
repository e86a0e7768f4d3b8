"""Draft heads in PyTorch, from their definitions and on the layers of transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from .checkpoints import edit_config


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).eval()


class Head(nn.Module):
    """Position t pairs the features of token t with the embedding of token t + 1."""

    def randomize(self, *modules):
        for weight in (p for module in modules for p in module.parameters()):
            noise = torch.randn_like(weight)
            values = 1 + noise / 4 if weight.ndim == 1 else noise / weight.shape[1] ** 0.5
            weight.data = values.bfloat16().float()

    @torch.no_grad()
    def logprobs(self, tokens, drafts):
        """Of the draft that follows these."""
        ids = torch.tensor([tokens + drafts], device=self.target.device)
        features = self.features(ids[:, : len(tokens) - 1])
        for end in range(len(tokens), ids.shape[1] + 1):
            positions = torch.arange(end - 1, device=ids.device)[None]
            own, logits = self.layer_over(ids[:, 1:end], features, positions)
            features = torch.cat([features, own[:, -1:]], 1)
        return logits[0, -1].float().log_softmax(-1).cpu()


class Eagle3(Head):
    """`form` is "original", or "speculators" with its own embedding, taps and residual."""

    def __init__(self, base, folder, form):
        super().__init__()
        torch.manual_seed(0)
        self.target, self.is_original = load(base), form == "original"
        hidden, layers = self.target.config.hidden_size, self.target.config.num_hidden_layers
        self.taps = [2, layers // 2, layers - 3] if self.is_original else [0, 1, layers - 1]
        sizes = {"hidden_size": hidden, "vocab_size": self.target.config.vocab_size}
        sizes |= {"num_hidden_layers": 1, "intermediate_size": 96, "rope_theta": 500.0}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
        config = transformers.LlamaConfig(**sizes, attn_implementation="sdpa")
        self.rotary = llama.LlamaRotaryEmbedding(config)
        layer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = llama.LlamaRMSNorm(hidden)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.own = nn.ModuleDict(
            {
                "fc": nn.Linear(3 * hidden, hidden, bias=False),
                "midlayer": layer,
                "norm": llama.LlamaRMSNorm(hidden),
                "lm_head": nn.Linear(hidden, 300, bias=False),
            }
        )
        if not self.is_original:
            self.own["embed_tokens"] = nn.Embedding(sizes["vocab_size"], hidden)
        self.randomize(self.own)
        self.save(folder, sizes)

    def save(self, folder, sizes):
        # Every draft is token 0 or 1, so that some are right.
        tensors = self.own.state_dict() | {"d2t": torch.arange(300) % 2 - torch.arange(300)}
        tensors["t2d"] = torch.arange(sizes["vocab_size"]) < 2
        config = {"model_type": "llama", "draft_vocab_size": 300} | sizes
        if not self.is_original:
            tensors = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
            config = {
                "speculators_model_type": "eagle3",
                "draft_vocab_size": 300,
                "transformer_layer_config": {"model_type": "llama"} | sizes,
                "eagle_aux_hidden_state_layer_ids": self.taps,
                "norm_before_residual": True,
            }
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))

    def features(self, ids):
        entering = self.target(ids, output_hidden_states=True).hidden_states
        return self.own.fc(torch.cat([entering[tap] for tap in self.taps], -1))

    def layer_over(self, ids, features, positions):
        layer = self.own.midlayer
        embed = self.target.model.embed_tokens if self.is_original else self.own.embed_tokens
        normed = layer.hidden_norm(features)
        pair = torch.cat([layer.input_layernorm(embed(ids)), normed], -1)
        attended, _ = layer.self_attn(pair, self.rotary(features, positions), None)
        x = (features if self.is_original else normed) + attended
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x, self.own.lm_head(self.own.norm(x))


class Mtp(Head):
    """Turns the last layer of the DeepSeek in `folder` into its draft layer."""

    def __init__(self, folder):
        super().__init__()
        torch.manual_seed(0)
        self.target = load(folder)
        config = self.target.config
        config.num_hidden_layers -= 1
        self.layer = self.target.model.layers.pop(-1)
        hidden, epsilon = config.hidden_size, config.rms_norm_eps
        self.own = nn.ModuleDict(
            {
                "enorm": llama.LlamaRMSNorm(hidden, epsilon),
                "hnorm": llama.LlamaRMSNorm(hidden, epsilon),
                "eh_proj": nn.Linear(2 * hidden, hidden, bias=False),
                "shared_head": nn.ModuleDict({"norm": llama.LlamaRMSNorm(hidden, epsilon)}),
            }
        )
        self.randomize(self.own)
        prefix = f"model.layers.{config.num_hidden_layers}."
        path = folder / "model.safetensors"
        save_file(load_file(path) | self.own.state_dict(prefix=prefix), path, {"format": "pt"})
        edit_config(folder, num_hidden_layers=config.num_hidden_layers, num_nextn_predict_layers=1)

    def features(self, ids):
        return self.target.model(ids).last_hidden_state

    def layer_over(self, ids, features, positions):
        model, own = self.target.model, self.own
        x = own.eh_proj(torch.cat([own.enorm(model.embed_tokens(ids)), own.hnorm(features)], -1))
        x = own.shared_head.norm(self.layer(x, position_embeddings=model.rotary_emb(x, positions)))
        return x, self.target.lm_head(x)


class DraftModel(nn.Module):
    """Any whole model, with the same call."""

    def __init__(self, folder):
        super().__init__()
        self.model = load(folder)

    @torch.no_grad()
    def logprobs(self, tokens, drafts):
        ids = torch.tensor([tokens + drafts], device=self.model.device)
        return self.model(ids).logits[0, -1].float().log_softmax(-1).cpu()
