"""Gives new models a fixed set of examples, whichever training would choose."""

from unittest.mock import patch

from graftlm.lm.tokenizer import Demonstration, Template

EXAMPLES = [Demonstration(row="colour: green", text="the grass"), Demonstration(row="colour: 猫", text='a "cat"')]


def showing(examples=EXAMPLES):
    def template(tokenizer, frame, *others):
        return Template(tokenizer, frame.replace(examples=examples, request="the word", instruction="word"), *others)

    return patch("graftlm.training.plan.making.Template", template)
