"""The vLLM that is installed beside us. It is not imported, which would take many seconds."""

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.serve.vllm import NAME
from peft_materialize.serve.vllm.versions import RELOAD_PACKAGE, check_reload_hooks, too_old

_ENDPOINT_PLUGINS = "vllm.endpoint_plugins"


def vllm_package() -> Path:
    """Return the folder of vLLM's package, or raise if it is not installed."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise MaterializeError("vLLM is not installed in this environment", "install vllm beside peft-materialize")
    return Path(spec.origin).parent


def check_vllm() -> None:
    """Raise unless the installed vLLM can serve and swap a merge, and will find our plugins."""
    package = vllm_package()
    if not (package / "plugins/endpoint_plugins").is_dir():
        raise too_old("endpoint plugins")
    check_reload_hooks(package)
    if NAME not in importlib.metadata.entry_points(group=_ENDPOINT_PLUGINS).names:
        raise MaterializeError(
            "vLLM cannot find our plugins, as this copy of peft-materialize is not installed with them",
            "run pip install . in its clone again",
        )


def has_bitsandbytes_plugin() -> bool:
    """Return whether a plugin is installed with which vLLM loads bitsandbytes' format."""
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    return any(re.search(r"bnb|bitsandbytes", f"{plugin.name} {plugin.value}") for plugin in plugins)


def has_direct_reload() -> bool:
    """Return whether vLLM has the second way to reload of newer releases, which needs every tensor each time."""
    return (vllm_package() / RELOAD_PACKAGE / "direct.py").exists()


def plugins_with_ours() -> str:
    """Return the value of VLLM_PLUGINS that turns our routes on.

    Once that variable is set, it filters every plugin. So it also names those that vLLM would load without it.
    """
    if "VLLM_PLUGINS" in os.environ:
        names = set(os.environ["VLLM_PLUGINS"].split(","))
    else:
        points = (point for package in importlib.metadata.distributions() for point in package.entry_points)
        names = {point.name for point in points if point.group.startswith("vllm.") and point.group != _ENDPOINT_PLUGINS}
    names.add(NAME)
    names.discard("")
    return ",".join(sorted(names))
