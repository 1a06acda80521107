"""The arguments that several commands share."""

from __future__ import annotations

from typing import Annotated

import typer

from tailrace.kernels.native import precision

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's file or folder, or an archive of one.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=VALUE",
        help="A literal such as [[1,2]], text, an image, or a .npy, .npz or .json file."
        " Without NAME=, a .npz or .json file of named inputs.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", "-o", metavar="NAME", help="A tensor to compute. By default, the model's outputs."
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,224,224,3", help="The shape of an input that is made up."),
]
Signature = Annotated[str | None, typer.Option(metavar="NAME", help="A SavedModel's signature or function.")]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="Which of a SavedModel's graphs.")
]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="MODULE", help="A module or a .py file that registers ops and kernels."),
]
Device = Annotated[str, typer.Option(metavar="cpu|gpu|gpu:N", help="Where to compute.")]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="By default, every core that may be used.")
]
Compile = Annotated[bool, typer.Option(help="Plan and compile, or run node by node.")]
Precision = Annotated[
    precision.Precision, typer.Option(help="To what products round their operands. tf32 is for a GPU.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
