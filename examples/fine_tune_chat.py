"""Fine-tune a small chat model on packed rows with transformers' Trainer. It runs on a CPU.

python examples/fine_tune_chat.py --input examples/chats.jsonl --output out/tuned
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import megatok
from megatok.data import ConversationSamples, PackedSFTDataset, preprocess

parser = argparse.ArgumentParser(description="Fine-tune a chat model on packed rows.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--input", default=Path(__file__).with_name("chats.jsonl"))
parser.add_argument("--output", type=Path, default=Path("out/tuned"))
parser.add_argument("--length", type=int, default=192, help="tokens in a row")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=2e-4)
args = parser.parse_args()

tokenizer = megatok.build_tokenizer(
    {
        "tokenizer_type": "SFTTokenizer",
        "tokenizer_model": args.model,
        "sft_tokenizer_prompt_format": "default",  # the model's own template
    }
)
samples = ConversationSamples(max_length=args.length)
summary = preprocess(args.input, args.output / "data/chats", tokenizer, samples=samples, workers=1)
rows = PackedSFTDataset(
    summary.prefixes[0], tokenizer, sequence_length=args.length, format="transformers"
)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
options = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=args.learning_rate,
    per_device_train_batch_size=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(model, options, train_dataset=rows, eval_dataset=rows)
before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"The loss on the answers went from {before:.2f} to {trainer.evaluate()['eval_loss']:.2f}.")
model.save_pretrained(args.output)
tokenizer.save_pretrained(args.output)
