"""`blend`: two models, interpolated."""

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.findings import warnings_in
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.merge.outputs.folder import Folder
from peft_materialize.merge.outputs.single_file import SingleFile
from peft_materialize.merge.pipeline import execute
from peft_materialize.merge.planning.blend.operation import Blend, HowToBlend


def declare(parser: CommandParser) -> None:
    for name, meaning in (("a", "a safetensors file or a model folder"), ("b", "another"), ("out", "the result")):
        parser.add_argument(name, metavar=name.upper(), help=meaning)
    parser.add_options(HowToBlend)
    parser.add_options(
        Recipe,
        "dtype",
        "rounding",
        "quantize",
        "min_delta_kept",
        "strict",
        "accept",
        "overwrite",
        "max_shard_size",
        "workers",
        "rehash",
    )


def run(options: Options, terminal: Terminal) -> int:
    a, b, out = (parse_path(options.pop(name), name.upper()) for name in ("a", "b", "out"))
    how = HowToBlend(**take(HowToBlend, options))
    recipe = Recipe(**take(Recipe, options))
    target = Folder(out, recipe.overwrite) if a.is_dir() else SingleFile(out, recipe.overwrite)
    result = execute(Blend(a, b, how, recipe, terminal), target)
    data = {"path": str(out), "cached": result.cached, "manifest": result.manifest if a.is_dir() else None}
    terminal.result(
        str(out),
        data | {"delta_kept": result.manifest["delta_kept"], "warnings": warnings_in(result.findings)},
        "already blended" if result.cached else f"blended by {how.method} at alpha {how.alpha:g}",
    )
    return 0
