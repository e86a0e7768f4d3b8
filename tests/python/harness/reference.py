"""transformers as the oracle."""

import torch
import transformers

# FP32 must mean FP32, and cuDNN's attention would spend seconds on planning each new length.
torch.set_float32_matmul_precision("highest")
torch.backends.cuda.enable_cudnn_sdp(False)
# Test processes run side by side, and idle OpenMP threads spin.
torch.set_num_threads(min(torch.get_num_threads(), 4))
transformers.logging.disable_progress_bar()


class Reference:
    def __init__(self, folder, dtype="float32", device="cpu"):
        kind = transformers.AutoModelForCausalLM
        if transformers.AutoConfig.from_pretrained(folder).model_type == "mistral3":
            kind = transformers.AutoModelForImageTextToText
        model = kind.from_pretrained(
            folder,
            dtype=dtype,
            experts_implementation="eager",  # The others need aligned widths.
        )
        if getattr(model.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # The others leave the cap out.
        self._model = model.to(device).eval()

    @torch.inference_mode()
    def distributions(self, tokens):
        """Row i holds the logprobs of what follows tokens[: i + 1]."""
        ids = torch.tensor([tokens], device=self._model.device)
        return self._logits(ids)[0].float().log_softmax(-1)

    def _logits(self, ids):
        return self._model(ids, use_cache=False).logits

    def logprobs(self, tokens):
        """The logprob of each token but the first."""
        return self.distributions(tokens)[range(len(tokens) - 1), tokens[1:]].cpu()

    def greedy(self, prompt, max_tokens):
        """The tokens that `generate` adds, with the end token if it reaches one."""
        ids = torch.tensor([prompt], device=self._model.device)
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens
        )
        return output[0, len(prompt) :].tolist()
