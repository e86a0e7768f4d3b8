"""Continues a prompt: python generate.py MODEL PROMPT"""

import sys

from warploom import LLM, SamplingParams

model, prompt = sys.argv[1:]
llm = LLM(model)
outputs = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=16))
reply = outputs[0].outputs[0]
print(reply.text)
print(*reply.token_ids)
