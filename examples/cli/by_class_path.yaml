# Every check, with options. The script needs no import.
trainer:
  accelerator: cpu
  devices: 2
  strategy:
    class_path: lightning_ddp_guard.DDPGuardStrategy
    init_args:
      fail_on: warning
      ignore: [shared-randomness, scaling-efficiency]
      fix: false
      every_n_steps: 50
      hang_timeout: 90.5
    dict_kwargs:  # for DistributedDataParallel
      find_unused_parameters: true
