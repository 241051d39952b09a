import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

folder = Path(sys.argv[1])
accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
no_dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
config = BertConfig(vocab_size=20, max_position_embeddings=8, **sizes, **no_dropout)
model = BertForSequenceClassification(config)
rows = [{"input_ids": torch.randint(1, 20, (6,)), "labels": index % 2} for index in range(16)]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
scheduler = get_linear_schedule_with_warmup(optimizer, 0, 8)
model, optimizer, training, validation, scheduler = accelerator.prepare(
    model, optimizer, DataLoader(rows, 4, shuffle=True), DataLoader(rows[:7], 4), scheduler
)


def epoch():
    model.train()
    for batch in training:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        yield loss.item()


losses = list(epoch())
accelerator.save_state(folder / "state")
losses += epoch()
accelerator.load_state(folder / "state")
losses += epoch()

model.eval()
metrics = []
for batch in validation:
    with torch.no_grad():
        logits = model(**batch).logits
    metrics.append(accelerator.gather_for_metrics((logits, logits.argmax(-1), batch["labels"])))
assert sum(len(labels) for *_, labels in metrics) == 7

accelerator.wait_for_everyone()
accelerator.unwrap_model(model).save_pretrained(
    folder / "final", is_main_process=accelerator.is_main_process, save_function=accelerator.save
)
accelerator.save_model(model, folder / "weights")
torch.save([losses, metrics], folder / "losses.pt")
