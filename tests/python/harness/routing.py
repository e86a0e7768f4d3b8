"""Routers without near ties.

Where two experts nearly tie, rounding decides, and the wrong choice is an error hundreds of times
the usual one. A handful of those, in either program, would decide a ratio of mean errors. So the
first channels of the residual stream carry a code of the token, which no layer writes and which is
all that the routers read. Only codes that every router decides clearly are given out.
"""

import copy

import torch
import transformers

CHANNELS = 16
CANDIDATES = 100_000
TRIALS = 40
JITTER = 0.03  # Several times what BF16 does to a logit.
RMS_RANGE = (0.5, 6)  # Of the residual, which divides the logits.
ROUTER_DEVIATION = 0.5


def _routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def _clear_codes(router, codes, generator):
    """Returns those of `codes` whose experts survive any scale and jitter, and the experts."""
    router = copy.deepcopy(router).float()
    router.weight.data, router.hidden_dim = router.weight[:, :CHANNELS], CHANNELS
    chosen = router(codes / RMS_RANGE[1])[2].sort().values
    for rms in torch.linspace(*RMS_RANGE, TRIALS):
        jittered = codes + JITTER * torch.randn(codes.shape, generator=generator)
        same = (router(jittered / rms)[2].sort().values == chosen).all(-1)
        codes, chosen = codes[same], chosen[same]
    return codes, chosen


@torch.no_grad()
def make_decisive(model):
    """In the first router, one expert also takes every token and another takes none."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("post_attention_layernorm.weight"):
            parameter[:CHANNELS] = 1
        elif name.endswith(("experts.down_proj", "experts.down_proj_bias")):
            outputs_last = model.config.model_type == "gpt_oss"
            (parameter if outputs_last else parameter.mT)[..., :CHANNELS] = 0
        elif ".o_proj." in name or ".down_proj." in name:
            parameter[:CHANNELS] = 0

    codes = torch.randn(CANDIDATES, CHANNELS, generator=generator).to(model.dtype).float()
    for index, router in enumerate(_routers(model)):
        weight = torch.randn(len(router.weight), CHANNELS, generator=generator)
        router.weight.zero_()[:, :CHANNELS] = ROUTER_DEVIATION * weight
        codes, chosen = _clear_codes(router, codes, generator)
        if index == 0:
            ranked = chosen.flatten().bincount(minlength=len(weight)).argsort()
            codes = codes[(chosen == ranked[-1]).any(-1) & (chosen != ranked[0]).all(-1)]
    embedding = model.get_input_embeddings().weight
    embedding[:, :CHANNELS] = codes[: len(embedding)]


@torch.no_grad()
def expert_loads(folder, tokens):
    """For each router, how many of `tokens` each expert takes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", experts_implementation="eager"
    )
    loads = []

    def count(router, _, outputs):
        loads.append(outputs[2].flatten().bincount(minlength=len(router.weight)).tolist())

    for router in _routers(model):
        router.register_forward_hook(count)
    model(torch.tensor([tokens]))
    return loads
