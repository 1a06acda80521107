"""A way for an op to take over the parameters of the op that it is a gradient, or a variation, of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any, ForwardRef

from tailrace.registry.ops import F


def parameters_of(*others: Callable[..., Any], without: Collection[str] = ()) -> Callable[[F], F]:
    """Makes a rule's `**attrs` stand for the attributes of other rules, with their types and defaults.

    If it has `*inputs`, they stand for their inputs.
    """

    def extend(rule: F) -> F:
        own = inspect.signature(rule).parameters.values()
        parameters = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        takes_inputs = any(p.kind is p.VAR_POSITIONAL for p in own)
        for other in others:
            for name, p in inspect.signature(other).parameters.items():
                if (takes_inputs or p.kind is p.KEYWORD_ONLY) and name not in (*parameters, *without):
                    parameters[name], hint = p, other.__annotations__[name]
                    is_text = isinstance(hint, str)
                    rule.__annotations__[name] = (
                        ForwardRef(hint, module=other.__module__) if is_text else hint
                    )
        ordered = sorted(parameters.values(), key=lambda p: p.kind)
        rule.__signature__ = inspect.Signature(ordered)  # type: ignore[attr-defined]
        return rule

    return extend
