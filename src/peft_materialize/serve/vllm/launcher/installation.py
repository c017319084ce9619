"""The vLLM beside us. It is not imported, which would take many seconds."""

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path

from peft_materialize.common.errors import MaterializeError
from peft_materialize.serve.vllm import NAME
from peft_materialize.serve.vllm.versions import too_old

_ROUTES = "vllm.endpoint_plugins"
_RELOAD = "model_executor/model_loader/reload"
# A folder of vLLM's package -> the hook that it stands for.
_HOOKS = {"plugins/endpoint_plugins": "endpoint plugins", _RELOAD: "reloading weights"}


def check_vllm() -> None:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise MaterializeError("vLLM is not installed in this environment", "install vllm beside peft-materialize")
    for folder, hook in _HOOKS.items():
        if not (Path(spec.origin).parent / folder).is_dir():
            raise too_old(hook)
    if NAME not in importlib.metadata.entry_points(group=_ROUTES).names:
        raise MaterializeError(
            "vLLM cannot find our plugins, as this copy of peft-materialize is not installed with them",
            "run pip install . in its clone again",
        )


def has_bitsandbytes_plugin() -> bool:
    plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
    return any(re.search(r"bnb|bitsandbytes", f"{plugin.name} {plugin.value}") for plugin in plugins)


def has_direct_reload() -> bool:
    """Newer releases have a second way to reload, which needs every tensor each time."""
    spec = importlib.util.find_spec("vllm")
    return bool(spec and spec.origin and (Path(spec.origin).parent / _RELOAD / "direct.py").exists())


def plugins_with_ours() -> str:
    """VLLM_PLUGINS must name our routes. Once it is set it filters every plugin, so it names the usual ones too."""
    if "VLLM_PLUGINS" in os.environ:
        names = set(os.environ["VLLM_PLUGINS"].split(","))
    else:
        points = (point for package in importlib.metadata.distributions() for point in package.entry_points)
        names = {point.name for point in points if point.group.startswith("vllm.") and point.group != _ROUTES}
    return ",".join(sorted((names | {NAME}) - {""}))
