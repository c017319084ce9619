"""A model that is spread over devices. Without a GPU, the meta device is the only second one."""

import pytest
import torch
from peft import get_peft_model
from support.cases import lora
from support.trainers import load

from peft_materialize.merge.inputs.loading import connect_devices


def test_a_live_model_runs_across_two_devices(bases):
    live = get_peft_model(load(bases("llama")), lora(target_modules=["q_proj", "lm_head"])).eval()
    model = live.get_base_model()
    for part in (model.model.layers[1], model.model.norm, model.lm_head):
        part.to("meta")
    ids = torch.arange(8)[None]
    with pytest.raises(RuntimeError, match="device"):
        live(input_ids=ids)
    connect_devices(live)
    assert live(input_ids=ids).logits.is_meta
