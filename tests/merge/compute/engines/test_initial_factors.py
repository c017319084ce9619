"""A run pays for PiSSA's decomposition once."""

import pytest
from support.cases import EXACT, lora

from peft_materialize.merge.compute.engines import initial_factors


@pytest.mark.parametrize("method", initial_factors.METHODS)
def test_a_later_checkpoint_reuses_the_factors_unless_they_are_damaged(case, cache, monkeypatch, method):
    one, decomposed, decompose = case().train(lora(init_lora_weights=method)), [], initial_factors._initialised
    monkeypatch.setattr(initial_factors, "_initialised", lambda *given: decomposed.append(1) or decompose(*given))
    one.merge(scale=0.001)  # faint, so that each tensor is read several times
    one.merge(dtype="float32")
    assert len(decomposed) == 4
    assert one.error() < EXACT
    damaged = min((cache / "factors-v1").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\0\0\x80\x3f")
    one.merge()
    assert len(decomposed) == 5
    assert one.error() < 0.04
