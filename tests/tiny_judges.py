"""Tiny judges with random weights, built offline."""

import string

import torch
import transformers as tf

from graftlm.core.pretrained import hushed

SIZE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SPREAD = 0.5  # Of the random weights. With less, a narrow judge gives every pair the same answer.
NLI = ("neutral", "contradiction", "entailment")
LETTERS = [character for character in string.printable if not character.isspace()]
PIECES = [(piece, -5.0) for piece in ("▁", "▁the", "▁is", "▁red", *LETTERS)]


def _unigram(*special):
    """As in the real vocabularies, the special tokens are also pieces."""
    return [*((token, 0.0) for token in special), *PIECES]


def _deberta(labels):
    tokenizer = tf.DebertaV2Tokenizer(vocab=_unigram("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"))
    config = tf.DebertaV2Config(
        **SIZE,
        **{"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        **{"max_relative_positions": 32, "norm_rel_ebd": "layer_norm", "position_biased_input": False},
        **{
            "vocab_size": len(tokenizer),
            "pooler_hidden_size": SIZE["hidden_size"],
            "initializer_range": SPREAD,
            **labels,
        },
    )
    return tf.DebertaV2ForSequenceClassification(config), tokenizer


def _roberta(labels):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", "Ċ", *LETTERS]
    tokenizer = tf.RobertaTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 514, "initializer_range": SPREAD}
    return tf.RobertaForSequenceClassification(tf.RobertaConfig(**SIZE, **sizes, **labels)), tokenizer


def _t5(labels):
    config = tf.T5Config(vocab_size=256, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    tokenizer = tf.T5Tokenizer(vocab=_unigram("<pad>", "</s>", "<unk>"), extra_ids=0)
    return tf.T5ForConditionalGeneration(config), tokenizer


def _siglip(labels):
    tokenizer = tf.T5Tokenizer(vocab=_unigram("<pad>", "</s>", "<unk>"), extra_ids=0)
    text = SIZE | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1}
    config = tf.SiglipConfig(text_config=text, vision_config=SIZE | {"image_size": 32, "patch_size": 8})
    model = tf.SiglipModel(config)
    model.logit_scale.data.fill_(2.0)
    model.logit_bias.data.fill_(-1.0)
    return model, tokenizer, tf.SiglipImageProcessorPil(size={"height": 32, "width": 32})


def save_judge(folder, family="deberta", classes=NLI, seed=0):
    """Without `classes`, it has two that have no names."""
    build = {"deberta": _deberta, "roberta": _roberta, "t5": _t5, "siglip": _siglip}[family]
    with torch.random.fork_rng(devices=[]), hushed():
        torch.manual_seed(seed)
        for part in build({"id2label": dict(enumerate(classes))} if classes else {}):
            part.save_pretrained(folder)
    return str(folder)
