# Every check, with no settings. The script must import lightning_ddp_guard.
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp_guard
