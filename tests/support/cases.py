"""A base, an adapter and the live PEFT model that judges their merge."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from peft_materialize import MaterializeError, materialize
from peft_materialize.common.findings import CATALOGUE, Refused
from support.tiny_models import FAMILIES, load_base, logits, save_adapter

ENGINES = ("stream", "transformers")
TOLERANCE = 0.04
EXACT = 1e-3  # for an fp32 output, which only the order of additions separates from the live model
PROGRAM = [sys.executable, "-m", "peft_materialize"]


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options)


def weights(folder):
    return {
        name: tensor for file in Path(folder).glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


def is_rounded_to_nearest(written, exact):
    """A value that is halfway, to fp32's last bit, may go either way: a BLAS and our own kernel add in other orders."""
    if written.equal(exact.to(written.dtype)):
        return True
    last_bit = torch.finfo(torch.float32).eps * exact.nan_to_num(0, 0, 0).abs().max()
    below, above = (exact - last_bit).to(written.dtype), (exact + last_bit).to(written.dtype)
    return written.itemsize == 2 and bool(((below <= written) & (written <= above)).all())


def codes(result):
    return [finding.code for finding in result.findings]


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = change(tensors)
    result = changed if isinstance(changed, dict) else tensors
    save_file({name: tensor.contiguous().clone() for name, tensor in result.items()}, path, {"format": "pt"})


def cli(*arguments, env=None, **options):
    """Run the command in a process of its own."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True, env=environment, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def need(found, what):
    """A missing program is skipped on a laptop, and fails in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


class Case:
    def __init__(self, family, root):
        self.family, self.root = family, root
        self.base, self.adapter, self.output = root / "base", root / "adapter", root / "output"
        self.adapter_file = self.adapter / "adapter_model.safetensors"
        self.adapter_config = self.adapter / "adapter_config.json"
        self.flags = ["--base", self.base, "--adapter", self.adapter]

    def load(self, folder=None):
        return load_base(self.family, folder or self.base)

    def train(self, config=None, model=None, std=0.05):
        model = self.load() if model is None else model
        self.plain = logits(model)
        self.live_model = save_adapter(model, config or lora(), self.adapter, std)
        self.live = logits(self.live_model)
        return self

    def rename_keys(self, rename):
        edit_tensors(self.adapter_file, lambda tensors: {rename(key): value for key, value in tensors.items()})

    def merge(self, **options):
        return materialize(self.base, self.adapter, self.output, **{"overwrite": True} | options)

    def error(self, folder=None, auto=None):
        """‖merged − live‖ / ‖base − live‖ over logits, with the output loaded by plain transformers."""
        auto = auto or FAMILIES[self.family][0]
        model, report = auto.from_pretrained(folder or self.output, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"], report
        return float((logits(model.eval()) - self.live).norm() / (self.plain - self.live).norm())

    def check(self, engines=ENGINES, auto=None, **options):
        """Each engine's output is the live model: closely in the base's dtype, and exactly in fp32."""
        for engine in engines:
            exact = materialize(
                self.base, self.adapter, self.root / f"exact-{engine}", engine=engine, dtype="float32", **options
            )
            assert self.error(exact.path, auto) < EXACT, engine
        result = self.merge(**options)
        assert result.manifest["engine"] == engines[0]
        unrounded = weights(self.root / f"exact-{engines[0]}")
        assert all(is_rounded_to_nearest(tensor, unrounded[name]) for name, tensor in weights(self.output).items())
        assert (error := self.error(auto=auto)) < TOLERANCE, error
        return result

    def found(self, code, *words, **options):
        """The merge has this one finding, which the gate treats by its severity: when it is new, and on a hit."""
        severity = CATALOGUE[code].severity
        for _ in ("new", "already there"):
            if severity != "note":
                before = snapshot(self.root)
                with pytest.raises(Refused) as caught:
                    self.merge(strict=severity == "doubt", **options)
                assert [one.code for one in caught.value.findings] == [code]
                assert snapshot(self.root) == before
            passing = {"wrong": dict(accept=code), "doubt": {}, "note": dict(strict=True)}[severity]
            result = self.merge(**passing, **options)
            [finding] = result.findings
            assert finding.code == code
            assert [word for word in words if word not in f"{finding.message} {finding.hint}"] == [], finding
        return result

    def refused(self, *words, **options):
        """The merge exits 2 with these words, and leaves nothing behind."""
        before = sorted(self.root.rglob("*")), snapshot(self.root)
        with pytest.raises(MaterializeError) as caught:
            materialize(**{"base": self.base, "adapter": self.adapter, "output": self.output} | options)
        assert caught.value.exit_code == 2 and caught.value.hint
        assert all(word in str(caught.value) for word in words), str(caught.value)
        assert (sorted(self.root.rglob("*")), snapshot(self.root)) == before
