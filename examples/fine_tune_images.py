"""Teach a tiny vision-language model to name the colours of pictures, on packed rows.

python examples/fine_tune_images.py --output out/colours

Each conversation shows two pictures, and each row holds several conversations. So the model can
learn the answers only if every picture reaches the right positions of its row.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import (
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    default_data_collator,
    set_seed,
)

import megatok
from megatok.data import ConversationSamples, PackedSFTDataset, preprocess
from megatok.tokenizer import MultimodalTokenizer

COLOURS = ["red", "green", "blue", "yellow"]
PIXELS, PATCH_PIXELS = 16, 8
IMAGE_TOKENS = (PIXELS // PATCH_PIXELS) ** 2


def draw_conversations(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "chats.jsonl").open("w") as file:
        for number in range(count):
            messages, images = [], []
            for turn, colour in enumerate(random.choices(COLOURS, k=2)):
                picture = Image.new("RGB", (PIXELS, PIXELS), "white")
                ImageDraw.Draw(picture).circle(random.choices(range(5, 12), k=2), 6, colour)
                images.append(str(folder / f"{number}-{turn}.png"))
                picture.save(images[-1])
                messages.append({"role": "user", "content": "<image>?"})
                messages.append({"role": "assistant", "content": colour})
            print(json.dumps({"messages": messages, "images": images}), file=file)
    return folder / "chats.jsonl"


def tiny_model(tokenizer: MultimodalTokenizer) -> LlavaForConditionalGeneration:
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(
            image_size=PIXELS, patch_size=PATCH_PIXELS, num_hidden_layers=1, **sizes
        ),
        text_config=LlamaConfig(vocab_size=tokenizer.vocab_size, num_hidden_layers=1, **sizes),
        image_token_index=tokenizer.token_id("<image>"),
        vision_feature_layer=-1,
    )
    return LlavaForConditionalGeneration(config)


def batch_of(rows: PackedSFTDataset, numbers: list[int]) -> dict[str, torch.Tensor]:
    """Rows differ in their number of images, and the model takes those of a batch as one list."""
    images = [Image.open(image.path) for number in numbers for image in rows.images(number)]
    pixels = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    return default_data_collator([rows[number] for number in numbers]) | {"pixel_values": pixels}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny vision-language model.")
    parser.add_argument("--output", type=Path, default=Path("out/colours"))
    parser.add_argument("--steps", type=int, default=120)
    args = parser.parse_args()
    set_seed(0)

    base = megatok.build_tokenizer({"tokenizer_type": "ByteLevelTokenizer"})
    tokenizer = MultimodalTokenizer(base, "identity", ["<image>"], "")
    corpus = draw_conversations(args.output / "pictures", 200)
    samples = ConversationSamples(image_tokens=IMAGE_TOKENS, append_eod=True)
    summary = preprocess(corpus, args.output / "chats", tokenizer, samples=samples, workers=1)
    train, unseen = (
        PackedSFTDataset(
            summary.prefixes[0],
            tokenizer,
            sequence_length=64,
            format="transformers",
            documents=part,
        )
        for part in (range(180), range(180, 200))
    )

    model = tiny_model(tokenizer)
    train.check_model(model, batch_size=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    test_batch = batch_of(unseen, list(range(len(unseen))))
    before = model(**test_batch).loss.item()
    for _ in range(args.steps):
        model(**batch_of(train, random.sample(range(len(train)), 4))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    output, labels = model(**test_batch), test_batch["labels"][:, 1:]
    is_right = (output.logits[:, :-1].argmax(-1) == labels)[labels >= 0]
    print(f"On unseen pictures, the loss went from {before:.2f} to {output.loss.item():.2f}.")
    print(f"{is_right.float().mean():.0%} of the answers' tokens are right.")


if __name__ == "__main__":
    main()
