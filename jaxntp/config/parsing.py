"""Values as people type them, in a YAML file or on the command line."""

from __future__ import annotations

import decimal
import re
from typing import Any

import yaml

_MOST_DIGITS = 30


def whole_number(value: Any) -> Any:
    """The integer that text such as `0100`, `1e5` or `1.5e3` spells. Anything else is returned as it is."""
    try:
        number = decimal.Decimal(value) if isinstance(value, str | float) else None
    except decimal.InvalidOperation:
        return value
    if number is None or not number.is_finite() or number.adjusted() > _MOST_DIGITS:
        return value
    return int(number) if number == int(number) else value


class ConfigLoader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where `0100` is 64 and `1:30` is 90. It also lets a repeated key replace the first."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?\d[\d_]*", node.value):
            return int(node.value.replace("_", ""))
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping, keys = super().compose_mapping_node(anchor), set()
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in keys:
                    raise yaml.YAMLError(f"{key.value} is given again on line {key.start_mark.line + 1}. Keep one.")
                keys.add(key.value)
        return mapping


for _kind in ("int", "float"):
    ConfigLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", ConfigLoader.construct_number)
