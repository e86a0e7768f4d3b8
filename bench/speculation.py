"""What n-gram drafts gain and cost: python bench/speculation.py WARPLOOM MODEL [FLAG...]

Two servers, with and without drafts, take turns at each prompt. Times are medians, and include the
prompt, which is never cached.
"""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

ROUNDS = 9
CODE = '''def mean(values):
    """Returns the average of the values."""
    if not values:
        raise ValueError("there is nothing to average")
    total = 0
    for value in values:
        total += value
    return total / len(values)


def variance(values):
    """Returns the mean squared distance from the average."""
    center = mean(values)
    total = 0
    for value in values:
        total += (value - center) ** 2
    return total / len(values)
'''
EDIT = f"Here is some code:\n\n```python\n{CODE}```\n\nRewrite it with `total` renamed to `acc`."
CASES: dict[str, dict[str, Any]] = {
    "copy and edit": {"content": EDIT, "temperature": 0, "max_tokens": 128},
    "prose": {"content": "Why is the sky blue?", "temperature": 1, "max_tokens": 128},
    # Any of a few tokens, at random: there is always a draft, and it is rarely right.
    "useless drafts": {
        "content": "Why is the sky blue?",
        "temperature": 100,
        "allowed_token_ids": list(range(1000, 1016)),
        "max_tokens": 512,
    },
}


@contextlib.contextmanager
def serve(program: str, *arguments: str) -> Iterator[str]:
    command = [program, "serve", *arguments, "--port", "0", "--no-enable-prefix-caching"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                if found := re.search(r"listening on (http://\S+:\d+)", line):
                    yield found[1]
                    return
            sys.exit(f"{' '.join(command)} did not start")
        finally:
            server.terminate()


def ask(url: str, content: str, **fields: object) -> tuple[float, str]:
    body = {"messages": [{"role": "user", "content": content}], "seed": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body | fields).encode(),
        {"Content-Type": "application/json"},
    )
    start = time.perf_counter()
    with urllib.request.urlopen(request, timeout=600) as response:
        text = json.load(response)["choices"][0]["message"]["content"]
    return time.perf_counter() - start, text


def main() -> None:
    with serve(*sys.argv[1:]) as plain, serve(*sys.argv[1:], "--speculate", "ngram") as drafting:
        for name, case in CASES.items():
            rounds = [(ask(plain, **case), ask(drafting, **case)) for _ in range(ROUNDS)]
            if any(without[1] != with_drafts[1] for without, with_drafts in rounds):
                sys.exit(f"{name}: the replies differ")
            old, new = (statistics.median(pair[i][0] for pair in rounds) for i in (0, 1))
            print(f"{name}: {old:.3f} s without drafts, {new:.3f} s with, {old / new:.2f} times")


if __name__ == "__main__":
    main()
