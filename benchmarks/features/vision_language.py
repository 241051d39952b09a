"""The races of vision-language models, on batches as a collator for chats about images makes them.

Each example has zero to two images, a prompt without labels, an answer, and padding up to the
longest. DDP pads each rank's examples only to their own longest.
"""

import random
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.parallel import DistributedDataParallel

from benchmarks import peers
from benchmarks.interfaces import own_loop, parallelized
from benchmarks.race import laps

IMAGE, VIDEO, START, END = 3, 4, 5, 6
PATCH = 4
WARM_UP = 8
"""Sizes become symbolic, and the packed forms are compiled, within these rounds."""


@dataclass(frozen=True)
class VisionLanguage:
    family: str
    is_traceable: bool = True
    """Whether `parallelize` takes it. If not, its images also differ in size."""

    peer_name = "DDP"

    def races(self, workload, rounds, folder):
        def examples(turn):
            rng = random.Random(turn)
            torch.manual_seed(turn)
            return [self._example(workload, rng) for _ in range(2 * workload.rows)]

        def collating(step):
            return lambda batch: step(self._collated(batch))

        steps = {
            "peer": self._ddp(workload),
            "distribute": collating(own_loop(self._model(workload), "dp")),
        }
        if self.is_traceable:
            step = parallelized(self._model(workload), self._collated(examples(0)), "dp")
            steps["parallelize"] = collating(step)
        yield laps(steps, examples, rounds, WARM_UP)

    def _ddp(self, workload):
        """A rank without images has unused parameters, and so has any with a LLaVA."""
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model = DistributedDataParallel(
                self._model(workload),
                gradient_as_bucket_view=True,
                broadcast_buffers=False,
                find_unused_parameters=True,
            )
        step = peers.training_step(model)

        def run(batch):
            count = len(batch) // dist.get_world_size()
            own = self._collated(batch[dist.get_rank() * count :][:count])
            labels = sum(int((each["labels"] != -100).sum()) for each in batch)
            return step(own | {"num_items_in_batch": labels / dist.get_world_size()})

        return run

    def _model(self, workload):
        torch.manual_seed(0)
        text = dict(
            hidden_size=workload.width,
            intermediate_size=workload.hidden,
            num_attention_heads=workload.heads,
            num_key_value_heads=workload.groups,
            num_hidden_layers=workload.layers,
            vocab_size=workload.vocabulary,
            use_cache=False,
            bos_token_id=1,
            eos_token_id=2,
        )
        return _BUILDERS[self.family](text, workload)

    def _example(self, workload, rng):
        side = _side(workload)
        sides = [side] if self.is_traceable else [side - 1, side, side + 1]
        count = rng.choice([0, 1, 1, 2])
        sizes = [(rng.choice(sides), rng.choice(sides)) for _ in range(count)]
        images = [token for h, w in sizes for token in (START, *[IMAGE] * (h * w), END)]
        prompt, answer = (rng.randrange(4, workload.length // 2) for _ in range(2))
        words = torch.randint(END + 1, workload.vocabulary, (prompt + answer,))
        ids = torch.cat([torch.tensor([1, *images]), words])
        labels = torch.where(torch.arange(len(ids)) < len(ids) - answer, -100, ids)
        if self.is_traceable:
            pixels = [torch.randn(1, 3, PATCH * h, PATCH * w) for h, w in sizes]
        else:  # four patches of two frames make a token
            pixels = [torch.randn(4 * h * w, 6 * PATCH**2) for h, w in sizes]
        return {"input_ids": ids, "labels": labels, "pixels": pixels, "sizes": sizes}

    def _collated(self, examples):
        def padded(key, fill):
            return torch.nn.utils.rnn.pad_sequence([each[key] for each in examples], True, fill)

        ids = padded("input_ids", 0)
        batch = dict(input_ids=ids, attention_mask=(ids != 0).long(), labels=padded("labels", -100))
        if name := _TOKEN_TYPES.get(self.family):
            batch[name] = (ids == IMAGE).long()
        if pixels := [image for each in examples for image in each["pixels"]]:
            batch["pixel_values"] = torch.cat(pixels)
        if pixels and not self.is_traceable:
            grids = [(1, 2 * h, 2 * w) for each in examples for h, w in each["sizes"]]
            batch["image_grid_thw"] = torch.tensor(grids)
        return batch


def _side(workload):
    """An image has this many tokens along each side, and so about a quarter of a row's length."""
    return round(workload.length**0.5 / 2)


def _vision(workload):
    return dict(
        hidden_size=workload.width // 2,
        intermediate_size=workload.hidden // 2,
        num_attention_heads=workload.heads // 2,
        num_hidden_layers=workload.layers,
        image_size=PATCH * _side(workload),
        patch_size=PATCH,
    )


def _llava(text, workload):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_vision(workload)),
        text_config=hf.LlamaConfig(**text),
        image_token_index=IMAGE,
    )
    return hf.LlavaForConditionalGeneration(config)


def _gemma3(text, workload):
    config = hf.Gemma3Config(
        vision_config=hf.SiglipVisionConfig(**_vision(workload), vision_use_head=False),
        text_config=hf.Gemma3TextConfig(**text, head_dim=workload.width // workload.heads),
        image_token_index=IMAGE,
        mm_tokens_per_image=_side(workload) ** 2,
    )
    return hf.Gemma3ForConditionalGeneration(config)


def _qwen(text, workload):
    windows = dict(window_size=8 * PATCH, fullatt_block_indexes=[workload.layers - 1])
    config = hf.Qwen2_5_VLConfig(**_qwen_settings(text, workload, windows))
    return hf.Qwen2_5_VLForConditionalGeneration(config)


def _qwen3(text, workload):
    vision = dict(num_position_embeddings=144, deepstack_visual_indexes=[0, workload.layers // 2])
    text = dict(text, head_dim=workload.width // workload.heads)
    config = hf.Qwen3VLConfig(**_qwen_settings(text, workload, vision))
    return hf.Qwen3VLForConditionalGeneration(config)


def _qwen_settings(text, workload, vision):
    vision = dict(
        vision,
        depth=workload.layers,
        hidden_size=workload.width // 2,
        intermediate_size=workload.hidden // 2,
        num_heads=workload.heads // 2,
        patch_size=PATCH,
        out_hidden_size=workload.width,
    )
    eighth = workload.width // workload.heads // 8
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2 * eighth, eighth, eighth])
    return dict(
        vision_config=vision,
        text_config=dict(text, rope_parameters=rope),
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )


_BUILDERS = {"llava": _llava, "gemma3": _gemma3, "qwen": _qwen, "qwen3": _qwen3}
_TOKEN_TYPES = dict(gemma3="token_type_ids", qwen="mm_token_type_ids", qwen3="mm_token_type_ids")
