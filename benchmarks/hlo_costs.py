"""What each operation of a compiled program reads, writes, multiplies and sends, on one device.

An operation reads each operand once and writes each result once: no cache helps it, and no tile is read twice. Of an
operand that it only slices or gathers it reads that part, and of an array that it updates in place it writes that part.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.hlo import Instruction, Program, numbers, parse

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "add-dependency"}
_COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}
_NOT_ONE_TO_ONE = {"dot", "custom-call", "fusion", "reduce", "reduce-window", "sort", "tuple"}
_MOVES = _FREE | {"slice", "dynamic-slice", "dynamic-update-slice", "copy", "transpose", "concatenate", "broadcast"}


class Operation(NamedTuple):
    source: str
    """JAX's name for it, with the named scopes around it."""
    kind: str
    """`collective`, `kernel` (not the compiler's own), `product`, `copy` or `elementwise` (with reductions)."""
    times: int
    """How often it runs. The other figures are of one run."""
    traffic: int
    flops: int
    """Of its matrix products. A kernel's are not known."""
    communicated: int
    """The whole array that a collective gathers, scatters or sums."""


def operations(text: str) -> list[Operation]:
    program = parse(text)
    return list(_walk(program, program.computations[program.entry], 1))


def _walk(program: Program, computation: list[Instruction], times: int) -> Iterator[Operation]:
    for each in computation:
        opcode = each.opcode.removesuffix("-start")
        if opcode == "while":
            trips = each.find(r'"known_trip_count":\{"n":"(\d+)"')
            if not trips:
                raise ValueError(f"The compiler does not know how often {each.name} loops, so it has no cost.")
            yield from _walk(program, program.called(each, "body"), times * int(trips))
        elif opcode == "conditional":
            raise ValueError(f"The cost of {each.name} depends on the branch that it takes.")
        elif opcode in ("call", "async"):
            yield from _walk(program, program.called(each, "(?:to_apply|calls)"), times)
        elif opcode not in _FREE and not opcode.endswith("-done"):
            yield _operation(program, each, opcode, times)


def _operation(program: Program, outer: Instruction, opcode: str, times: int) -> Operation:
    inner = _fused(program, outer)
    # A fusion that the compiler made up has no name, though its parts may.
    source = next(filter(None, (each.find(r'op_name="([^"]*)"') for each in [outer, *reversed(inner)])), "")
    if opcode in _COLLECTIVES:
        read = sum(operand.bytes for operand in outer.operands)
        # What starts a collective returns its operands beside its results; an older all-reduce does not.
        written = read if opcode == "all-reduce" else outer.bytes - read * (opcode != outer.opcode)
        return Operation(source, "collective", times, read + written, 0, max(read, written))
    if opcode == "fusion":
        traffic = _traffic(program.called(outer, "calls"))
    else:
        operands = {each.name: each._replace(opcode="parameter", operands=[]) for each in outer.operands}
        # cuBLAS and cuDNN return their scratch space last.
        scratch = outer.find('custom_call_target="(__cu)') and len(outer.shapes) > 1
        traffic = _traffic([*operands.values(), outer._replace(shapes=outer.shapes[:-1]) if scratch else outer])
    flops = sum(map(_flops, inner))
    if flops:
        kind = "product"
    elif any(each.opcode == "custom-call" for each in inner):
        kind = "kernel"
    else:
        kind = "copy" if all(each.opcode in _MOVES or each.shapes[0].elements == 1 for each in inner) else "elementwise"
    return Operation(source, kind, times, traffic, flops, 0)


def _fused(program: Program, outer: Instruction) -> list[Instruction]:
    if outer.opcode.removesuffix("-start") != "fusion":
        return [outer]
    return [part for each in program.called(outer, "calls") for part in _fused(program, each)]


def _traffic(computation: list[Instruction]) -> int:
    """Follow what is needed of each array back from the results. A part is known by the slice that asks for it."""
    needed: dict[str, dict[str, int]] = collections.defaultdict(dict)
    root, written = computation[-1], 0
    for result in root.operands if root.opcode == "tuple" else [root]:
        while result.opcode == "bitcast":
            result = result.operands[0]
        if result.opcode not in _UPDATE_OPERAND:
            written += result.bytes
            needed[result.name]["all"] = sum(shape.elements for shape in result.shapes)
        # Updates in a chain all write into the first one's array.
        while result.opcode in _UPDATE_OPERAND:
            update = result.operands[_UPDATE_OPERAND[result.opcode]]
            written += update.bytes
            for operand in result.operands[1:]:
                needed[operand.name]["all"] = operand.shapes[0].elements
            if result.opcode == "scatter":  # which adds to what is there
                needed[result.operands[0].name][result.name] = update.shapes[0].elements
            result = result.operands[0]
    read = 0
    for each in reversed(computation):
        parts = needed.get(each.name)
        if parts and each.opcode == "parameter":
            read += min(each.bytes, sum(parts.values()) * each.shapes[0].bits // 8)
        for index, operand in enumerate(each.operands if parts else ()):
            elements = sum(shape.elements for shape in operand.shapes)
            if each.opcode in _SLICES and index == 0:
                needed[operand.name][each.name] = each.shapes[0].elements
            elif each.opcode not in _NOT_ONE_TO_ONE and elements == each.shapes[0].elements:
                needed[operand.name] |= needed[each.name]
            else:
                needed[operand.name]["all"] = elements
    return read + written


def _flops(each: Instruction) -> int:
    if each.opcode != "dot" and not re.search(r'custom_call_target="__cublas', each.attributes):
        return 0
    contracted = numbers(each.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]*)'))
    return 2 * each.shapes[0].elements * math.prod(each.operands[0].shapes[0].sizes[axis] for axis in contracted)
