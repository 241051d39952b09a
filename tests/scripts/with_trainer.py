import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from tests.scripts.text import OPTIMIZER, QUIET, numbers_in, pretrained, sentences

folder = Path(sys.argv[1])
path = pretrained(folder / "pretrained")
tokenizer = AutoTokenizer.from_pretrained(path)
data = sentences("text").map(lambda row: tokenizer(row["text"]), remove_columns=["text"])


def trainer(steps):
    every_two = dict(eval_strategy="steps", eval_steps=2, save_steps=2, load_best_model_at_end=True)
    return Trainer(
        AutoModelForCausalLM.from_pretrained(path),
        TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            **every_two,
            **OPTIMIZER,
            **QUIET,
        ),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=data,
        eval_dataset=data.take(5),
        processing_class=tokenizer,
    )


trainer(2).train()
resumed = trainer(4)
resumed.train(resume_from_checkpoint=True)
resumed.save_model(folder / "final")
predictions = resumed.predict(data.take(3)).predictions
torch.save([numbers_in(resumed.state.log_history), torch.tensor(predictions)], folder / "losses.pt")
