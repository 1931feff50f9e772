import pytest
import torch
from transformers import AutoModelForCausalLM

from graftlm.lm.lora import LoraLinear, adapters_by_weight, add_lora, add_with_peft, untrained_adapters


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_our_layer_gives_the_bits_of_pefts(tiny_lm, family, dtype):
    ours, plain = (AutoModelForCausalLM.from_pretrained(tiny_lm(family), dtype=dtype) for _ in range(2))
    torch.manual_seed(0)
    add_lora(ours.requires_grad_(False), ours, family, 4, with_experts=True, on_mixers=False)
    paths = [path for path, module in ours.named_modules() if isinstance(module, LoraLinear)]
    torch.manual_seed(0)
    add_with_peft(plain, {path: plain.get_submodule(path) for path in paths}, [], family, 4)
    ids, results = torch.arange(3, 13).view(2, 5), []
    for model in (ours, plain):
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=1)
        untrained_adapters(model)[0].enable_adapters(False)
        for _ in range(2):
            (output := model(ids, labels=ids)).loss.backward()
            optimizer.step()
        assert len(untrained_adapters(model)) == 1
        deltas = {name: layer.get_delta_weight("default") for name, layer in adapters_by_weight(model).items()}
        results.append([output.logits, model.state_dict(), deltas])
    torch.testing.assert_close(*results, rtol=0, atol=0)
