"""Teach a language model 16 motions, from files in HumanML3D's layout, on a CPU.

    python examples/motion_lora.py --output signer

It writes the clips, preprocesses them, and trains LoRA and the new rows with `Trainer`, which it
interrupts halfway and resumes. Stock transformers and PEFT then load the result and generate.
The codes are random, not a VQ-VAE's, so this shows recall of the training set.
"""

import argparse
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as hf

from megatok.data import IndexedReader, MotionSamples, preprocess
from megatok.model import grow_embeddings, save_adapter, train_only_rows
from megatok.tokenizer import MotionTokenizer

WORDS = "hello thanks please sorry yes no water book house friend mother school rain cat eat sleep"
CAPTIONS = ("{}", "sign {}")
CODEBOOK_SIZE = 32


def write_clips(folder: Path) -> dict[str, list[int]]:
    """A text file and an array for each clip, and a list of the clips. Returns the right codes."""
    (folder / "texts").mkdir(parents=True, exist_ok=True)
    (folder / "codes").mkdir(exist_ok=True)
    random, expected = np.random.default_rng(0), {}
    clips = {f"{number:06}": word for number, word in enumerate(WORDS.split())}
    for clip, word in clips.items():
        codes = random.integers(CODEBOOK_SIZE, size=(1, random.integers(3, 7)))
        captions = [caption.format(word) for caption in CAPTIONS]
        np.save(folder / "codes" / f"{clip}.npy", codes)
        lines = (f"{caption}#{word}/NOUN#0.0#0.0\n" for caption in captions)
        (folder / "texts" / f"{clip}.txt").write_text("".join(lines))
        expected |= dict.fromkeys(captions, codes[0].tolist())
    (folder / "train.txt").write_text("\n".join(clips))
    return expected


def read_samples(prefix: str) -> list[dict[str, list[int]]]:
    reader = IndexedReader(prefix)
    samples = []
    for index in range(len(reader)):
        ids = reader[index].astype(np.int64)
        labels = np.where(reader.mask[index], ids, -100)
        samples.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return samples


class Interruption(hf.TrainerCallback):
    """Acts as Ctrl-C, or as a job's time limit, soon after the first checkpoint."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step > args.save_steps:
            raise KeyboardInterrupt


def make_trainer(args: argparse.Namespace, tok: MotionTokenizer, prefix: str) -> hf.Trainer:
    hf.set_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # the aim is to memorise
    new_ids = grow_embeddings(model, tok)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    train_only_rows(model, new_ids)

    options = hf.TrainingArguments(
        args.output / "checkpoints",
        max_steps=args.steps,
        save_steps=args.steps // 2,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        logging_steps=10,
        report_to=[],
        use_cpu=True,
    )
    padding = tok.to_huggingface()
    padding.pad_token = padding.pad_token or padding.eos_token  # the labels say what is trained
    collator = hf.DataCollatorForSeq2Seq(padding)
    return hf.Trainer(model, options, data_collator=collator, train_dataset=read_samples(prefix))


def generate(folder: Path, captions: list[str]) -> list[str]:
    """The answer to each caption. Nothing here needs megatok."""
    stock = hf.AutoTokenizer.from_pretrained(folder, padding_side="left")
    stock.pad_token = stock.pad_token or stock.eos_token
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [f"<T2M>\n\n{caption}" for caption in captions]
    if stock.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = stock.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = stock(prompts, padding=True, add_special_tokens=not stock.chat_template)
    batch = batch.convert_to_tensors("pt")
    ends = {"eos_token_id": stock.vocab["<MOT_END>"], "pad_token_id": stock.pad_token_id}
    output = model.generate(**batch, max_new_tokens=12, do_sample=False, **ends)
    return stock.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output", type=Path, required=True, help="a folder for all that is made")
    args = parser.parse_args()

    clips = args.output / "clips"
    expected = write_clips(clips)
    tok = MotionTokenizer(args.model, codebook_size=CODEBOOK_SIZE)
    samples = MotionSamples(tasks=["t2m"], codes_folder=clips / "codes")
    summary = preprocess(
        clips / "train.txt", args.output / "train", tok, samples=samples, workers=1
    )

    trainer = make_trainer(args, tok, summary.prefixes[0])
    trainer.add_callback(Interruption)
    try:
        trainer.train()
    except KeyboardInterrupt:
        print(f"Interrupted at step {trainer.state.global_step}. Resuming with a fresh model.")
    trainer = make_trainer(args, tok, summary.prefixes[0])
    trainer.train(str(args.output / "checkpoints" / f"checkpoint-{args.steps // 2}"))
    save_adapter(trainer.model, args.output / "adapter")

    answers, right = generate(args.output / "adapter", list(expected)), 0
    for (caption, codes), answer in zip(expected.items(), answers, strict=True):
        if answer == tok.detokenize(tok.encode_motion(codes)):
            right += 1
        else:
            print(f"{caption!r} gives {answer!r}, but should give the codes {codes}.")
    print(f"{right} of {len(expected)} captions give exactly the right codes.")


if __name__ == "__main__":
    main()
