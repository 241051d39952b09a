import sys
from pathlib import Path

import torch
from torch import nn

folder = Path(sys.argv[1])
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
generator = nn.Sequential(
    nn.ConvTranspose2d(4, 6, 4, bias=False),
    nn.BatchNorm2d(6),
    nn.ReLU(True),
    nn.ConvTranspose2d(6, 1, 4, 2, 1),
    nn.Tanh(),
).to(device)
discriminator = nn.Sequential(
    nn.utils.parametrizations.spectral_norm(nn.Conv2d(1, 6, 4, 2, 1)),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(6, 1, 4),
    nn.Sigmoid(),
).to(device)
for_generator = torch.optim.Adam(generator.parameters(), 2e-3, (0.5, 0.999), eps=1e-3)
for_discriminator = torch.optim.Adam(discriminator.parameters(), 2e-3, (0.5, 0.999), eps=1e-3)
criterion = nn.BCELoss()
fixed_noise = torch.randn(4, 4, 1, 1, device=device)

losses = []
for _ in range(3):
    real = torch.rand(6, 1, 8, 8).to(device)
    label = torch.ones(6, device=device)
    discriminator.zero_grad()
    on_real = criterion(discriminator(real).view(-1), label)
    on_real.backward()
    fake = generator(torch.randn(6, 4, 1, 1, device=device))
    on_fake = criterion(discriminator(fake.detach()).view(-1), label.fill_(0))
    on_fake.backward()
    for_discriminator.step()

    generator.zero_grad()
    fooling = criterion(discriminator(fake).view(-1), label.fill_(1))
    fooling.backward()
    for_generator.step()
    losses.append([(on_real + on_fake).item(), fooling.item()])

with torch.no_grad():
    torch.save(generator(fixed_noise).detach().cpu(), folder / "samples.pt")
torch.save(generator.state_dict(), folder / "generator.pt")
torch.save(discriminator.state_dict(), folder / "discriminator.pt")
torch.save(losses, folder / "losses.pt")
