import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.cases import ENGINES, snapshot, weights

from peft_materialize import MaterializeError, materialize, merged, verify
from peft_materialize.common.files.digests import LocalFile


def test_importing_the_package_does_not_import_torch():
    script = "import sys, peft_materialize; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_merged_is_the_lazy_form_of_the_output(trained, engine):
    before = snapshot(trained.root)
    model = merged(trained.base, trained.adapter, engine=engine, dtype=torch.float16)
    tensors = dict(model)
    assert snapshot(trained.root) == before
    assert model.shapes == {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert (model.layers_merged, model.param_count) == (4, trained.load().num_parameters())
    assert "absent" not in model and model.get("absent") is None
    model["lm_head.weight"].zero_()
    torch.testing.assert_close(weights(model.save(trained.output)), tensors, rtol=0, atol=0)
    assert materialize(trained.base, trained.adapter, trained.output, dtype="float16").cached and verify(trained.output)
    torch.testing.assert_close(load_file(model.save(trained.root / "one.safetensors")), tensors, rtol=0, atol=0)
    for taken in (trained.root / "one.safetensors", trained.adapter_file):
        with pytest.raises(MaterializeError):
            model.save(taken)


def test_reading_one_tensor_reads_only_it_and_its_factors(trained, monkeypatch):
    model, read, counts = merged(trained.base, trained.adapter), LocalFile.read_into, []
    monkeypatch.setattr(
        LocalFile, "read_into", lambda self, offset, room: (counts.append(len(room)), read(self, offset, room))
    )
    tensor = model["model.layers.1.self_attn.q_proj.weight"]
    assert sum(counts) == tensor.nbytes + 2 * 4 * 32 * 4


@pytest.mark.parametrize(
    "options",
    [
        dict(scael=2),
        dict(scale="much"),
        dict(scale=[1, 2]),
        dict(workers=0),
        dict(dtype="int8"),
        dict(tolerance=1),
        dict(scale=1e39),
    ],
)
def test_a_bad_keyword_is_a_materialize_error_that_survives_pickling(trained, options):
    with pytest.raises(MaterializeError) as caught:
        materialize(trained.base, trained.adapter, **options)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
