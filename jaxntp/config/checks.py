"""Checks shared by the sections of a config."""

from __future__ import annotations

import math
import numbers

from jaxntp.errors import UserError


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_known_version(version: object, newest: int, file: object) -> None:
    """Every release reads what earlier ones wrote."""
    if type(version) is not int or version < 1:
        raise UserError(f"{file} has format_version {version}, which no jaxntp wrote. Restore it from a copy.")
    require(version <= newest, f"{file} has format_version {version}; this jaxntp knows {newest}. Upgrade jaxntp.")


def require_whole(name: str, value: object, least: int, most: int) -> None:
    """`value` is unset, or a whole number in that range."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most
    require(value is None or whole, f"{name} is {value!r}; it must be a whole number from {least:,} to {most:,}.")


def require_positive(section: str, config: object, *names: str, or_zero: bool = False) -> None:
    """Each named field is unset, or finite and above zero."""
    for name in names:
        value = getattr(config, name)
        if value is not None:
            if isinstance(value, numbers.Integral):
                require(int(value) < 2**63, f"{section}.{name} is too large; it must be below 2^63.")
            else:
                require(math.isfinite(value), f"{section}.{name} is {value}; it must be a finite number.")
            allowed = value > 0 or (or_zero and value == 0)
            require(allowed, f"{section}.{name} is {value}; it must be {'0 or more' if or_zero else 'above 0'}.")
