import torch
from support import COLOURS, assert_equal, full_pass, random_targets, train, untrained
from transformers import AutoModelForCausalLM

TARGETS = random_targets(3, 6)


def test_a_weight_of_zero_gives_the_conditional_model(lm):
    model, rows = untrained(lm, "shallow-fusion", lm_weight=0)
    assert_equal(full_pass(model, rows, TARGETS), full_pass(model, rows, TARGETS, model.method.conditional))


def test_the_lm_sees_no_input_and_enters_with_its_weight(lm):
    model, rows = untrained(lm, "shallow-fusion", lm_weight=0.5)
    cue = model.source([{}]).ids[0]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(lm)(torch.tensor([cue + ids[:-1] for ids in TARGETS])).logits
    conditional = torch.stack(full_pass(model, rows, TARGETS, model.method.conditional))
    expected = (conditional + 0.5 * logits[:, -6:].log_softmax(-1)).log_softmax(-1)
    assert_equal(torch.stack(full_pass(model, rows, TARGETS)), expected)


def test_the_weight_is_chosen_on_validation_data_and_the_lm_never_changes(lm):
    model = train(COLOURS, lm, "shallow-fusion", valid=COLOURS[:2], lm_weight=None, steps=20)
    losses = dict(model._record["stages"][1]["losses"])
    assert len(set(losses.values())) > 1
    assert_equal(model._model.method.lm_weight.item(), min(losses, key=losses.get))
    assert_equal(model._model.lm.model.state_dict(), AutoModelForCausalLM.from_pretrained(lm).state_dict())
