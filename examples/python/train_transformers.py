"""Teaches a tiny GPT-2 to count: torchrun --nproc-per-node 2 train_transformers.py FOLDER

A second run resumes from the last checkpoint in FOLDER. Needs transformers and accelerate.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from halay.transformers import Trainer  # in place of transformers.Trainer


def main(folder: str) -> None:
    args = TrainingArguments(folder, max_steps=60, learning_rate=0.01, save_steps=20)
    config = GPT2Config(
        vocab_size=40, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(40).unfold(0, 8, 1)]
    trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=rows)
    trainer.accelerator.wait_for_everyone()  # By now rank 0 has made the folder.
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    output = trainer.predict(rows)
    is_right = output.predictions.argmax(-1)[:, :-1] == output.label_ids[:, 1:]
    if trainer.is_world_process_zero():
        print(f"accuracy={is_right.mean():.3f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "counting")
