"""A model name for each merge. Harnesses cache answers by that name, and some load the tokenizer that it points at.

So the name is a link to the tokenizer's folder. It lies in the server's own temporary folder, and therefore differs
between two servers too, which may compute the same merge in different ways.
"""

from contextlib import suppress
from pathlib import Path


def name_ending(key: str) -> str:
    """Return the last part of the name of the merge with this key."""
    return f"merge-{key[:16]}"


def make_name(folder: Path, key: str, tokenizer: Path) -> str:
    """Make a link in `folder` to the tokenizer, and return its path, which is the merge's name."""
    link = folder / name_ending(key)
    with suppress(FileExistsError):  # the merge was served before
        link.symlink_to(tokenizer.absolute(), target_is_directory=True)
    return str(link)
