"""A tiny Llama, its tokenizer and some rows, in place of what a script would download."""

import random

from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuv"]
QUIET = dict(report_to=[], disable_tqdm=True, logging_steps=1, bf16=False)
OPTIMIZER = dict(learning_rate=0.01, adam_epsilon=1e-3, max_grad_norm=0.5)

disable_progress_bars()


def pretrained(folder):
    """Saves the model and the tokenizer, and returns the path to load them by."""
    set_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    config = LlamaConfig(
        vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    return str(folder)


def sentences(column):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[2:], k=rng.randint(2, 6))) + " " for _ in range(18)]
    return Dataset.from_dict({column: texts})


def numbers_in(history):
    keys = ("loss", "grad_norm", "eval_loss", "reward")
    return [[log[key] for key in keys if key in log] for log in history]
