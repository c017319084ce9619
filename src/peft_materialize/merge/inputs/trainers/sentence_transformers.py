"""sentence-transformers. Pooling and Dense layers follow the transformer, each in a folder that modules.json lists."""

import re
from collections.abc import Iterator

from peft_materialize.common.files.digests import InputFile
from peft_materialize.common.locations.location import Subfolder

from .format import RunFacts, TrainerFormat

MODULES = "modules.json"
FILES = re.compile(r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json|\d+_\w+/.*")


def _files_below(folder: Subfolder, prefix: str) -> Iterator[tuple[str, InputFile]]:
    yield from ((prefix + name, folder.open(name)) for name in folder.files if name[0] != ".")
    for name in folder.folders:
        yield from _files_below(folder / name, f"{prefix}{name}/")


def read_run(folder: Subfolder, facts: RunFacts) -> Iterator[str]:
    if MODULES not in folder.files:
        return
    for name in filter(FILES.fullmatch, folder.files):
        facts.modules[name] = folder.open(name)
        yield name
    for name in folder.folders:
        if FILES.fullmatch(f"{name}/"):
            facts.modules |= dict(_files_below(folder / name, f"{name}/"))
            yield f"{name}/"


FORMAT = TrainerFormat(read_run=read_run)
