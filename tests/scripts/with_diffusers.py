import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from safetensors.torch import save_file

folder = Path(sys.argv[1])
accelerator = Accelerator()
torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(8, 8),
    norm_num_groups=2,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
).requires_grad_(False)
targets = ["to_q", "to_k", "to_v", "to_out.0"]
inject_adapter_in_model(LoraConfig(r=2, init_lora_weights="gaussian", target_modules=targets), unet)
unet.to(accelerator.device)
trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
average = EMAModel(trained, decay=0.9)
optimizer = torch.optim.AdamW(trained, lr=1e-2, eps=1e-3)
unet, optimizer = accelerator.prepare(unet, optimizer)
scheduler = DDPMScheduler(num_train_timesteps=20)

losses = []
for _ in range(3):
    images = torch.rand(4, 1, 8, 8).to(accelerator.device)
    noise = torch.randn_like(images)
    times = torch.randint(20, (4,), device=images.device)
    predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    loss = torch.nn.functional.mse_loss(predicted.float(), noise.float())
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    average.step(trained)
    losses.append(loss.detach().item())

average.store(trained)
average.copy_to(trained)
pipeline = DDPMPipeline(accelerator.unwrap_model(unet), scheduler)
pipeline.set_progress_bar_config(disable=True)
generator = torch.Generator().manual_seed(0)
samples = pipeline(2, generator, num_inference_steps=2, output_type="np").images
pipeline.save_pretrained(folder / "averaged")
average.restore(trained)

save_file(get_peft_model_state_dict(unet), folder / "lora.safetensors")
torch.save(average.state_dict(), folder / "average.pt")
torch.save([losses, torch.tensor(samples)], folder / "losses.pt")
