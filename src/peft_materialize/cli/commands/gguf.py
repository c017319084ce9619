"""`gguf`: a model folder for llama.cpp."""

from peft_materialize.cli.parser import CommandParser, Options, take
from peft_materialize.cli.terminal import Terminal
from peft_materialize.common.errors import require
from peft_materialize.common.options.parsers import parse_path
from peft_materialize.common.options.recipe import Recipe
from peft_materialize.common.units import format_size
from peft_materialize.merge.outputs.gguf.k_quants import K_QUANTS


def declare(parser: CommandParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--output", metavar="FILE.gguf", required=True)
    parser.add_argument(
        "--outtype",
        type=str.lower,
        choices=("f32", "f16", "bf16", "q8_0", *K_QUANTS),
        metavar="TYPE",
        help="f32, f16, bf16, q8_0, or a k-quant such as q4_k_m, which needs llama-quantize; default: the model's own",
    )
    parser.add_options(Recipe, "overwrite", "strict", "accept")


def run(options: Options, terminal: Terminal) -> int:
    require("gguf", "gguf")
    from peft_materialize.merge.outputs.gguf.export import export_gguf

    folder, target = parse_path(options["folder"], "DIR"), parse_path(options.pop("output"), "--output")
    recipe = Recipe(**take(Recipe, options))
    outtype = export_gguf(folder, target, options.get("outtype"), recipe.overwrite, recipe.policy, terminal)
    size = target.stat().st_size
    terminal.result(
        str(target), {"path": str(target), "outtype": outtype, "size": size}, f"wrote {format_size(size)} of {outtype}"
    )
    return 0
