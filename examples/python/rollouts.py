"""Rollouts and training take turns on one device: python rollouts.py [MODEL [STEPS]]

REINFORCE teaches the model to begin its stories with fewer commas.
"""

import sys

import torch
from transformers import AutoModelForCausalLM
from warploom import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 5
device = "cuda" if torch.cuda.is_available() else "cpu"

policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, device_map=device)
optimizer = torch.optim.SGD(policy.parameters(), lr=3e-4)

with LLM(model, device=device, enable_sleep_mode=True, kv_cache_tokens=4096) as llm:
    for step in range(steps):
        params = SamplingParams(n=4, max_tokens=16, ignore_eos=True, logprobs=0, seed=step)
        [group] = llm.generate("Once upon a time", params, use_tqdm=False)
        llm.sleep(level=2)  # The trainer has the weights, so the engine need not keep them.

        prompt, replies = group.prompt_token_ids, group.outputs
        ids = torch.tensor([[*prompt, *reply.token_ids] for reply in replies], device=device)
        logits = policy(ids).logits[:, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, len(prompt) :, None]).sum((1, 2))
        rewards = logprobs.new_tensor([-reply.text.count(",") for reply in replies])
        (-(rewards - rewards.mean()) * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.empty_cache()

        sampled = logprobs.new_tensor([reply.cumulative_logprob for reply in replies])
        # The engine rounds each update to the checkpoint's dtype; dtype="float32" closes the gap.
        gap = (logprobs.detach() - sampled).abs().mean() / logits.shape[1]
        print(
            f"weights {group.weight_version}: reward {rewards.mean():.2f},",
            f"the trainer's logprobs differ by {gap:.4f} a token",
        )

        llm.wake_up(["weights"])
        llm.update_weights(policy.named_parameters())
        llm.wake_up(["kv_cache"])
