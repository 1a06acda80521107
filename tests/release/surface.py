"""The public interface, as lists of words: each function's parameters, and each command's options."""

import inspect
import re

import tailrace as tr

COMMANDS = ["show", "check", "run", "bench", "verify", "freeze", "batch", "ops", "cache", "serve"]
MEMBERS = {
    "Graph": "tensor save",
    "Session": "run function explain warm_up close",
    "Variable": "read_value assign assign_add assign_sub",
    "TensorArray": "write scatter unstack split read gather stack concat size",
    "random": "uniform normal categorical stateless_uniform stateless_normal stateless_categorical",
}


def parameters(thing):
    """With their defaults, and a star after those that have no position."""
    if (
        not callable(thing)
        or (isinstance(thing, type) and issubclass(thing, Exception))
        or thing is tr.Tensor
    ):
        return []
    listed = inspect.signature(thing).parameters.values()
    return [re.sub(r":[^=]*|at 0x\w+| ", "", str(p)) + "*" * (p.kind >= p.KEYWORD_ONLY) for p in listed]


def functions():
    found = {name: parameters(getattr(tr, name)) for name in tr.__all__}
    for owner, names in MEMBERS.items():
        found |= {f"{owner}.{name}": parameters(getattr(getattr(tr, owner), name)) for name in names.split()}
    return found


def options(help_text):
    return sorted(set(re.findall(r"--[a-z][a-z-]+", help_text)))
