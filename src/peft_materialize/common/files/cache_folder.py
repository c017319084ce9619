"""The cache's place."""

import os
from pathlib import Path


def cache_root() -> Path:
    """Return the cache's folder: $MATERIALIZE_CACHE, or else ours in the user's cache. It may not exist yet."""
    configured = os.environ.get("MATERIALIZE_CACHE")
    if configured:
        return Path(configured).expanduser().resolve()
    import platformdirs

    return platformdirs.user_cache_path("peft-materialize").resolve()


def cache_folder(name: str) -> Path:
    """Return a subfolder of the cache, which is created if need be."""
    root = cache_root()
    folder = root / name
    if not folder.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        # The tag makes backups skip the folder, so a folder that holds anything else does not get one.
        if not any(root.iterdir()):
            (root / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n# peft-materialize\n")
        folder.mkdir(exist_ok=True)
    return folder
