"""Rank 1 dies in torchrun's first attempt. The second attempt finds the guard's old keys in the agent's store."""

import os

import lightning.pytorch as pl
from job import Model, trainer_for
from torch.distributed import TCPStore

ATTEMPT = os.environ["TORCHELASTIC_RESTART_COUNT"]
store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


class DiesAtFirst(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if (ATTEMPT, trainer.global_rank, trainer.global_step) == ("0", 1, 3):
            for key in store.list_keys():
                if "/cpu/" in key:  # gloo would dial its old addresses, with or without the guard
                    store.delete_key(key)
            os._exit(1)


if ATTEMPT == "1":
    assert any("ddp_guard/status" in key for key in store.list_keys())
trainer_for("ddp", callbacks=[DiesAtFirst()]).fit(Model(faulty=False))
