"""GPU architectures, as compute capabilities: 90 is Hopper."""

import re

from . import cuda

FAMILIES = {
    "turing": frozenset({75}),
    "ampere": frozenset({80, 86, 87}),
    "ada": frozenset({89}),
    "hopper": frozenset({90}),
    "blackwell": frozenset({100, 103, 110, 120, 121}),
}
ALL = frozenset().union(*FAMILIES.values())
TESTED = ALL - FAMILIES["blackwell"]  # Those whose code a Hopper GPU can run.
BUNDLES = {**FAMILIES, "all": ALL}
FORMS = f"native, none, all, {', '.join(FAMILIES)}, or a list such as '90-real;100-real'"


def native() -> frozenset[int]:
    """A card that we do not know gets the code of the one before it, and one too old gets none."""
    cards = [card for card in cuda.capabilities() if card >= min(ALL)]
    return frozenset(max(known for known in ALL if known <= card) for card in cards)


def _parse_one(word: str) -> frozenset[int]:
    if word == "native":
        return native()
    if (named := {**BUNDLES, "none": frozenset()}.get(word)) is not None:
        return named
    match = re.fullmatch(r"([0-9]{2,3})[af]?(-real|-virtual)?", word)
    if word == "volta" or (match and int(match[1]) < min(ALL)):
        raise ValueError(f"{word} is too old: CUDA 13 cannot compile for Volta or anything earlier")
    if not match or int(match[1]) not in ALL:
        raise ValueError(f"'{word}' is no architecture; give {FORMS}")
    return frozenset({int(match[1])})


def parse(text: str) -> frozenset[int]:
    """Raises ValueError with the reason."""
    return frozenset().union(*(_parse_one(word.strip()) for word in re.split("[;,]", text.lower())))


def names(capabilities: frozenset[int]) -> list[str]:
    return [f"sm_{number}" for number in sorted(capabilities)]
