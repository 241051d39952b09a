import sys
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

folder = Path(sys.argv[1])
losses = []


class AutoEncoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 12))

    def forward(self, x):
        return self.encoder(x)

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
        self.log("train_loss", loss)
        losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.mse_loss(self.decoder(self(batch)), batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2, eps=1e-3)


def trainer(epochs):
    best = lightning.pytorch.callbacks.ModelCheckpoint(folder, "best", monitor="val_loss")
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(max_epochs=epochs, gradient_clip_val=0.5, callbacks=[best], **quiet)


lightning.seed_everything(0)
data = torch.randn(20, 12)
loaders = DataLoader(data, 8, shuffle=True), DataLoader(data[:6], 6)
model = AutoEncoder()
trainer(2).fit(model, *loaders)
resumed = trainer(3)
resumed.fit(AutoEncoder(), *loaders, ckpt_path=folder / "best.ckpt")
losses.append(resumed.callback_metrics["val_loss"].item())
torch.save([losses, model(data).detach()], folder / "losses.pt")
