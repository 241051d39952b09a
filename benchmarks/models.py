"""The models that the benchmarks train, with random weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers as hf
from transformers.modeling_outputs import CausalLMOutput

EXPERTS, TOP = 16, 2
"""A Mixtral's experts in a layer, and how many of them a token goes to."""


class RecurrentModel(torch.nn.Module):
    """A language model that is called as transformers' are."""

    def __init__(self, vocabulary, width, layers):
        super().__init__()
        self.embedding = torch.nn.Embedding(vocabulary, width)
        self.lstm = torch.nn.LSTM(width, width, layers, batch_first=True)
        self.head = torch.nn.Linear(width, vocabulary)

    def forward(self, input_ids, labels):
        hidden, _ = self.lstm(self.embedding(input_ids))
        logits = self.head(hidden[:, :-1])
        return CausalLMOutput(F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()))


@dataclass(frozen=True)
class Workload:
    architecture: str
    width: int
    hidden: int
    heads: int
    groups: int
    vocabulary: int
    length: int
    layers: int = 4
    rows: int = 4

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        if self.architecture == "gpt2":
            no_dropout = dict(
                resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
            )  # so that the losses can be compared
            sizes = dict(
                n_embd=self.width, n_inner=self.hidden, n_head=self.heads, n_layer=self.layers
            )
            tokens = dict(
                vocab_size=self.vocabulary, n_positions=self.length, bos_token_id=0, eos_token_id=0
            )
            return hf.GPT2LMHeadModel(
                hf.GPT2Config(**sizes, **tokens, **no_dropout, use_cache=False)
            )
        if self.architecture == "lstm":
            return RecurrentModel(self.vocabulary, self.width, self.layers)
        settings = dict(
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_attention_heads=self.heads,
            num_key_value_heads=self.groups,
            num_hidden_layers=self.layers,
            vocab_size=self.vocabulary,
            use_cache=False,
        )
        if self.architecture == "mixtral":
            routing = dict(num_local_experts=EXPERTS, num_experts_per_tok=TOP)
            return hf.MixtralForCausalLM(hf.MixtralConfig(**settings, **routing))
        return hf.LlamaForCausalLM(hf.LlamaConfig(**settings))

    def skeleton(self) -> torch.nn.Module:
        """A Llama whose parameters are on the meta device."""
        with torch.device("meta"):
            model = self.model()
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        return model

    def batch(self, seed: int = 0) -> dict[str, torch.Tensor]:
        ids = torch.randint(
            self.vocabulary, (self.rows, self.length), generator=torch.Generator().manual_seed(seed)
        )
        return {"input_ids": ids, "labels": ids.clone()}


WORKLOADS = {
    "tiny": Workload("llama", 64, 176, 4, 2, 512, length=32),
    "small": Workload("llama", 256, 704, 8, 4, 4096, length=128),
    "large": Workload(
        "llama", 768, 2048, 12, 4, 8192, length=128, layers=6
    ),  # ten times the parameters of "small"
    "gpt2": Workload("gpt2", 256, 1024, 8, 8, 4096, length=128),
}


def llama3_8b(layers: int = 32, rows: int = 64, length: int = 2048) -> Workload:
    return Workload("llama", 4096, 14336, 32, 8, 128256, length, layers, rows)


def blocks(model: torch.nn.Module) -> torch.nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
