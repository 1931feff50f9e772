"""An LM that is to be sharded never comes to the device whole."""

from dataclasses import replace

import torch
from support import MIXED, MIXED_INPUTS, full_pass, prepare, random_targets

from graftlm.training.plan import build


def test_only_one_of_its_blocks_at_a_time_is_on_the_device(device, tiny_lm):
    on_cpu, plan, _ = prepare(MIXED, tiny_lm("llama"), input=MIXED_INPUTS, shard=True)
    rows, targets = [item.example.inputs for item in plan.train], random_targets(3, 4)
    wanted, state = full_pass(on_cpu, rows, targets), {key: value.clone() for key, value in on_cpu.state_dict().items()}
    model = build(replace(plan, distributed=replace(plan.distributed, world_size=2), device=torch.device(device)))
    model.load_state_dict(state)

    def places():
        return [block.mlp.up_proj.weight.device.type == device for block in model.lm.blocks]

    seen = []
    for block in model.lm.blocks:
        block.mlp.register_forward_hook(lambda *_: seen.append(places()))
    assert (model.device.type, places()) == (device, [False, False, True])  # the last block is never sharded
    torch.testing.assert_close(
        [part.cpu() for part in full_pass(model, rows, targets)], list(wanted), atol=1e-3, rtol=0
    )
    assert [True, False, True] in seen and not any(map(all, seen)) and places() == [False, False, True]
