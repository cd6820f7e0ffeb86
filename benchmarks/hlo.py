"""Read the text of an optimized XLA program into its instructions."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    bits: int

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        return self.elements * self.bits // 8


class Instruction(NamedTuple):
    name: str
    opcode: str
    shapes: list[Shape]
    """Of the result; several if that is a tuple."""
    operands: list[Instruction]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.shapes)

    def find(self, pattern: str) -> str:
        """The pattern's group in the attributes, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Program(NamedTuple):
    computations: dict[str, list[Instruction]]
    """Operands come before their users, and the root is last."""
    entry: str

    def called(self, caller: Instruction, role: str) -> list[Instruction]:
        return self.computations[caller.find(rf"\b{role}=%([\w.-]+)")]


def parse(text: str) -> Program:
    """From `compiled.as_text()`."""
    computations, entry, name = dict[str, list[Instruction]](), "", ""
    known: dict[str, Instruction] = {}
    roots = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            name, known = header[2], {}
            computations[name], entry = [], name if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            own, result, opcode, operands, attributes = found.groups()
            shapes = [Shape(numbers(sizes), int(bits or 8)) for bits, sizes in _ARRAY.findall(result)]
            inputs = [known[each] for each in re.findall(r"%([\w.-]+)", operands)]
            known[own] = Instruction(own, opcode, shapes, inputs, attributes)
            if line.lstrip().startswith("ROOT"):
                roots[name] = known[own]
            else:
                computations[name].append(known[own])
    return Program({name: [*others, roots[name]] for name, others in computations.items()}, entry)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
