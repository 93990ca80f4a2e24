# Only these checks, on the stock strategy.
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  callbacks:
    - class_path: lightning_ddp_guard.SamplerGuard
    - class_path: lightning_ddp_guard.MetricSyncGuard
      init_args:
        fail_on: warning
    - class_path: lightning_ddp_guard.SyncBatchNormGuard
      init_args:
        require: true
    - class_path: lightning_ddp_guard.QueueGuard
    - class_path: lightning_ddp_guard.LRScalingGuard
      init_args:
        reference_lr: 5e-2
        reference_batch_size: 16
        rule: linear
    - class_path: lightning_ddp_guard.DivergenceGuard
