import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder = Path(sys.argv[1])
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
data = TensorDataset(torch.randn(22, 1, 6, 6), torch.randint(3, (22,)))
loader = DataLoader(data, batch_size=8, shuffle=True, num_workers=1, multiprocessing_context="fork")
model = nn.Sequential(
    nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
criterion = nn.CrossEntropyLoss()

losses = []
for _ in range(2):
    model.train()
    for images, labels in loader:
        loss = criterion(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    scheduler.step()
    model.eval()
    with torch.no_grad():
        predictions = model(data.tensors[0].to(device)).argmax(1).cpu().numpy()
    losses.append(float((predictions == data.tensors[1].numpy()).mean()))

torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")
torch.save(losses, folder / "losses.pt")
