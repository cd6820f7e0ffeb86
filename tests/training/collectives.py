"""What the devices send to each other in a program that XLA has compiled for CPUs."""

import math
import re
from typing import NamedTuple

COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\((.*?)\)")


class Collective(NamedTuple):
    source: str
    """JAX's name for the operation, with the named scopes around it."""
    times: int
    """How often it runs, counting the loops around it."""
    communicated: int
    """The bytes of the whole array that it gathers, scatters or sums."""


def bytes_of(types):
    arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", types)
    return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def collectives(text):
    """From `compiled.as_text()`."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def walk(name, times):
        for line in bodies[name].splitlines():
            if loop := re.search(r" while\(.*body=%([\w.-]+)", line):
                yield from walk(loop[1], times * int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1]))
            elif call := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                yield from walk(call[1], times)
            elif found := COLLECTIVE.search(line):
                types = dict(re.findall(r"%(\S+) = (.*?) [a-z][\w-]*\(", bodies[name]))
                operands = " ".join(types[each] for each in re.findall(r"%([\w.-]+)", found[2]))
                size = max(bytes_of(found[1]), bytes_of(operands))
                yield Collective("".join(re.findall(r'op_name="([^"]*)"', line)), times, size)

    return list(walk(re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1], 1))
