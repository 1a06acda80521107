"""Choices: what one attempt at a plan has learnt, so that the next can avoid it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tailrace.graph.node import Node
from tailrace.registry.sizes import Size


class Retry(BaseException):
    """The choices have changed. It is no `Exception`, since those are taken for a node's failure."""


@dataclass
class Choices:
    pinned: set[str] = field(default_factory=set)  # backed symbols that are planned for one value, by name
    aliases: dict[str, str] = field(default_factory=dict)  # for a name, an earlier one that must be equal
    # For a node of the source: an op whose native kernel has declined it, or what its list must do without.
    declined: set[tuple[Node, str]] = field(default_factory=set)
    checks_every_result: bool = False  # against max_memory, even one that fusion might have spared
    fed: set[int] = field(default_factory=set)  # the feeds whose values any attempt has taken for symbols

    def pin(self, symbols: Iterable[Size]) -> bool:
        """Returns whether that will make them all concrete."""
        symbols = list(symbols)
        if not symbols or any(symbol.example is None for symbol in symbols):
            return False
        self.pinned.update(symbol.name for symbol in symbols)
        return True
