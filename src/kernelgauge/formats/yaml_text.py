"""YAML from users, which may repeat a key by mistake, or stand for far more than it holds."""

from typing import Any

import yaml

from kernelgauge.errors import InputError

_MOST_VALUES = 100_000


def read_yaml(text: str | bytes, origin: object) -> Any:
    """Raises InputError, which names `origin`."""
    try:
        if node := yaml.compose(text, yaml.SafeLoader):
            _count_values(node, {})
        return yaml.safe_load(text)
    except RecursionError:
        raise InputError(f"{origin}: is nested too deeply, or within itself; flatten it") from None
    except (LookupError, AttributeError):  # PyYAML's, as for "!!bool x"
        raise InputError(f"{origin}: has a value that does not fit its !! tag; fix it") from None
    except (yaml.YAMLError, ValueError) as error:
        words = (
            str(error).replace('in "<unicode string>",', "at").replace('in "<byte string>",', "at")
        )
        words = " ".join(words.split())
        raise InputError(f"{origin}: is not valid YAML ({words}); fix the syntax") from None


def _count_values(node: yaml.Node, counts: dict[int, int]) -> int:
    """With each alias written out. Raises ValueError for too many, and for a repeated key."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in counts:
        members = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            members = [member for pair in node.value for member in pair]
        counts[id(node)] = 1 + sum(_count_values(member, counts) for member in members)
        if counts[id(node)] > _MOST_VALUES:
            raise ValueError(f"with its aliases written out, it has over {_MOST_VALUES:,} values")
    return counts[id(node)]


def _refuse_repeats(keys: list[yaml.ScalarNode]) -> None:
    seen = set()
    for key in keys:
        if (key.tag, key.value) in seen and key.value != "<<":
            raise ValueError(f'line {key.start_mark.line + 1} repeats the key "{key.value[:80]}"')
        seen.add((key.tag, key.value))
