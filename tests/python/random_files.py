"""Saved models with random damage. For hunt.py, a case is a seed.

Damaged bytes must be refused, or change nothing. Damaged JSON under a right checksum must load, or be refused.
"""

import copy
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch

import warpweld
from saved_models import KEPT, Contents, Kept

ORIGINAL = KEPT / "format_1.ww"
ODD_VALUES = (None, True, -1, 0, 1, 2, 5, 64, 2**31 - 1, 2**40, 2**63 - 1, -(2**63), 2**64, 0.5, "", [], {})


def places(value):
    """Each container with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damage_json(random, value):
    found = list(places(value))
    container, key = random.choice(found)
    alike = [
        each[other] for each, other in found if other == key and type(each[other]) is type(container[key])
    ]
    match random.randrange(4):
        case 0:
            del container[key]
        case 1:
            container[key] = random.choice(ODD_VALUES)
        case _:
            container[key] = copy.deepcopy(random.choice(alike))
    return value


def damage_bytes(random, data):
    header = 8 + int.from_bytes(data[:8], "little")
    place = random.randrange(random.choice([header, header, len(data)]))
    inserted = random.choice([b"", bytes([data[place] ^ 1 << random.randrange(8)]), random.randbytes(3)])
    return data[:place] + inserted + data[place + random.choice([len(inserted), len(inserted), 1]) :]


def cases(options):
    return [str(seed) for seed in range(options.seed, options.seed + (options.count or 1000))]


def try_bytes(random, path):
    path.write_bytes(damage_bytes(random, ORIGINAL.read_bytes()))
    weights = warpweld.load(path, device="cpu").weights
    return [
        f"{name} differs"
        for name, want in Kept().state_dict().items()
        if not torch.equal(weights[name], want)
    ]


def try_json(random, path):
    contents = Contents(ORIGINAL)
    name = random.choice(
        ["warpweld/graph"] * 3 + ["warpweld/manifest", "warpweld/kernels", "warpweld/python"]
    )
    contents.set_json(name, damage_json(random, contents.json(name)))
    warpweld.load(contents.write(path), device="cpu")
    return []


def run(name, options):
    generator = random.Random(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            failures = generator.choice([try_bytes, try_json, try_json])(generator, Path(folder, "model.ww"))
        except warpweld.Error:
            return Counter(refused=1), []
        except Exception as error:
            return Counter(failed=1), [f"{name}: {error!r}"]
    return Counter(loaded=1), failures
