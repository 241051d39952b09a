"""Small builds of real vision-language models, with batches of any number of images."""

import torch
import transformers as hf

IMAGE, VIDEO, START, END, VOCAB = 3, 4, 5, 6, 97
TEXT = dict(
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=VOCAB,
    use_cache=False,
    bos_token_id=1,
    eos_token_id=2,
)
VISION = dict(
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=16,
    patch_size=8,
)


def llava(layers=2):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT | {"num_hidden_layers": layers}),
        image_token_index=IMAGE,
        image_seq_length=4,
    )
    return hf.LlavaForConditionalGeneration(config)


def gemma3():
    text = dict(TEXT, head_dim=8, sliding_window=6)
    config = hf.Gemma3Config(
        vision_config=hf.SiglipVisionConfig(**VISION, vision_use_head=False),
        text_config=hf.Gemma3TextConfig(
            **text, layer_types=["sliding_attention", "full_attention"]
        ),
        image_token_index=IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
        mm_tokens_per_image=4,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return model


def _qwen_parts(depth):
    vision = dict(
        depth=depth,
        hidden_size=16,
        intermediate_size=24,
        num_heads=2,
        patch_size=2,
        window_size=8,
        fullatt_block_indexes=[depth - 1],
        out_hidden_size=TEXT["hidden_size"],
    )
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])
    # With the usual small weights, attention is nearly uniform, and wrong positions hardly show.
    text = dict(TEXT, rope_parameters=rope, initializer_range=0.2)
    tokens = dict(image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START)
    return dict(vision_config=vision, text_config=text, **tokens)


def qwen(depth=2):
    config = hf.Qwen2_5_VLConfig(**_qwen_parts(depth), vision_end_token_id=END)
    return hf.Qwen2_5_VLForConditionalGeneration(config)


def qwen_omni():
    """Its positions also depend on arguments that Qwen2.5-VL lacks."""
    audio = dict(encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=8, d_model=8)
    config = hf.Qwen2_5OmniThinkerConfig(**_qwen_parts(2), audio_config=audio)
    return hf.Qwen2_5OmniThinkerForConditionalGeneration(config)


def qwen2():
    """Its encoder has no windows, and leaves its features in the order of the patches."""
    parts = _qwen_parts(2)
    vision = dict(depth=2, embed_dim=16, mlp_ratio=2, num_heads=2, patch_size=2, hidden_size=32)
    config = hf.Qwen2VLConfig(**parts | {"vision_config": vision}, vision_end_token_id=END)
    return hf.Qwen2VLForConditionalGeneration(config)


def qwen3():
    """Its encoder interpolates a table of positions, and also returns its layers' features."""
    parts = _qwen_parts(2)
    vision = {key: value for key, value in parts["vision_config"].items() if "window" not in key}
    parts["vision_config"] = dict(vision, num_position_embeddings=16, deepstack_visual_indexes=[0])
    parts["text_config"]["head_dim"] = 8
    return hf.Qwen3VLForConditionalGeneration(hf.Qwen3VLConfig(**parts, vision_end_token_id=END))


def llava_next():
    config = hf.LlavaNextConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT | {"num_hidden_layers": 1}),
        image_token_index=IMAGE,
        image_grid_pinpoints=[[16, 16], [16, 32]],
    )
    return hf.LlavaNextForConditionalGeneration(config)


def tokens(images, length):
    """Returns padded examples with unlabelled prompts. `images` has each one's token counts."""
    ids = torch.randint(END + 1, VOCAB, (len(images), length))
    labels = ids.clone()
    mask = torch.ones_like(ids)
    for row, counts in enumerate(images):
        prompt = [1, *(token for count in counts for token in (START, *[IMAGE] * count, END))]
        end = min(len(prompt) + 3 + 2 * row, length)
        ids[row, : len(prompt)] = torch.tensor(prompt)
        labels[row, : len(prompt)] = -100
        ids[row, end:], labels[row, end:], mask[row, end:] = 0, -100, 0
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def llava_batch(counts, length=24):
    """`counts` has the number of images of each example."""
    batch = tokens([[4] * count for count in counts], length)
    if sum(counts):
        batch["pixel_values"] = torch.randn(sum(counts), 3, 16, 16)
    return batch


def gemma3_batch(counts, length=24):
    batch = llava_batch(counts, length)
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE).long()}


def qwen_batch(counts, length=24):
    """The images differ in size, and some have windows that are not full."""
    sizes = iter([(4, 4), (6, 4), (2, 4), (4, 6)] * 4)
    grids = [[next(sizes) for _ in range(count)] for count in counts]
    batch = tokens([[height * width // 4 for height, width in own] for own in grids], length)
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).int()
    if sum(counts):
        batch["image_grid_thw"] = torch.tensor([(1, *size) for own in grids for size in own])
        batch["pixel_values"] = torch.randn(int(batch["image_grid_thw"].prod(1).sum()), 24)
    return batch


def llava_next_batch(widths):
    """Each example has one image, which is so many tiles wide, or none for 0."""
    batch = tokens([[4 + 2 * (2 * width + 1)] * bool(width) for width in widths], 24)
    if given := [width for width in widths if width]:
        tiles = [torch.randn(1 + width, 3, 16, 16) for width in given]
        batch["pixel_values"] = torch.nn.utils.rnn.pad_sequence(tiles, batch_first=True)
        batch["image_sizes"] = torch.tensor([(16, 16 * width) for width in given])
    return batch


MODELS = {
    "llava": (llava, llava_batch),
    "gemma3": (gemma3, gemma3_batch),
    "qwen": (qwen, qwen_batch),
}
COUNTS = [(1, 0, 1, 0), (1, 2, 0, 0), (0, 0, 0, 0), (0, 0, 0, 1), (1, 1, 1, 1), (2, 0, 0, 0)]
"""For each step, the number of images of each example."""
