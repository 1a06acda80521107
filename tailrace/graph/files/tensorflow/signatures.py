"""A MetaGraphDef's signatures: which ones are meant, and the dense tensors that each takes and gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tailrace.graph.files.tensorflow import schema
from tailrace.graph.files.tensorflow.calls import Calls, Sides
from tailrace.graph.files.tensorflow.objects import CALLABLE, Objects
from tailrace.graph.files.tensorflow.saver import Restore
from tailrace.graph.files.tensorflow.schema import Message
from tailrace.graph.files.tensorflow.tensors import NUMBERS, declared_spec
from tailrace.registry import Spec, dtypes
from tailrace.registry.errors import FileError
from tailrace.registry.ops import suggestion

DEFAULT_SIGNATURE = "serving_default"
DEFAULTS = (DEFAULT_SIGNATURE, "default")  # the second is a Hub module's
ALL = "*"
NAMES_SHOWN = 12

Names = str | Iterable[str] | None


def signature_specs(meta: Message) -> dict[str, tuple[dict[str, Spec], ...]]:
    def specs(side: dict[str, Message]) -> dict[str, Spec]:
        return {key: declared_spec(info.dtype, info.tensor_shape) for key, info in side.items()}

    return {name: tuple(map(specs, _sides(meta, name))) for name in _signature_names(meta)}


def default_name(signatures: Sequence[str], functions: Sequence[str]) -> str | None:
    """The usual one, or the only one. Functions count only in a model that has no signature."""
    names, usual = (signatures, DEFAULTS) if signatures else (functions, [CALLABLE])
    return next((name for name in usual if name in names), names[0] if len(names) == 1 else None)


def chosen_signatures(
    meta: Message, wanted: Names, restored: list[Restore]
) -> tuple[dict[str, Sides], list[str]]:
    """The first gives a graph its `inputs` and `outputs`. Also returns the set-up of any functions."""
    names, objects = _signature_names(meta), Objects(meta)
    if wanted is None:
        functions = [] if names else list(objects.listed())
        default = default_name(names, functions)
        wanted = [default or DEFAULT_SIGNATURE] if names or default else []
    elif wanted == ALL:
        wanted = sorted(names, key=lambda name: name not in DEFAULTS)
    chosen, calls = {}, None
    for name in dict.fromkeys([wanted] if isinstance(wanted, str) else wanted):
        if name in names:
            chosen[name] = _sides(meta, name)
        elif trace := objects.trace(name):
            calls = calls or Calls(meta, objects, restored)
            chosen[name] = calls.add_signature(name, trace)
        else:
            raise unknown_signature(name, names, list(objects.listed()))
    return chosen, calls.initializers if calls else []


def unknown_signature(name: str, signatures: list[str], functions: list[str]) -> FileError:
    choices = ", ".join(f'"{name}"' for name in signatures) or "none"
    if functions:
        shown = [f'"{name}"' for name in functions[:NAMES_SHOWN]] + ["..."] * (len(functions) > NAMES_SHOWN)
        choices += f", and the functions {', '.join(shown)}"
    return FileError(
        f'there is no signature "{name}" (it has {choices}){suggestion(name, signatures + functions)}'
    )


def _signature_names(meta: Message) -> list[str]:
    return sorted(name for name in meta.signature_def if not name.startswith("__saved_model_"))


def _sides(meta: Message, name: str) -> Sides:
    signature = meta.signature_def[name]
    return [_dense(signature.inputs), _dense(signature.outputs)]


def _dense(infos: Mapping[str, Message]) -> dict[str, Message]:
    """A sparse or a ragged tensor stands for the dense ones that it is made of."""
    dense = {}
    for key, info in sorted(infos.items()):
        if info.HasField("coo_sparse"):
            for part in ("indices", "values", "dense_shape"):
                dense[f"{key}/{part}"] = piece = schema.new("TensorInfo")
                piece.name = getattr(info.coo_sparse, f"{part}_tensor_name")
                piece.dtype = info.dtype if part == "values" else NUMBERS[dtypes.int64]
                piece.tensor_shape.unknown_rank = True
        elif components := info.composite_tensor.components:
            dense |= {f"{key}/{index}": component for index, component in enumerate(components)}
        else:
            dense[key] = info
    return dense
