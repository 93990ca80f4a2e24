"""The driver for any loop on torch.distributed. It infers steps and epochs from what torch is asked to do."""
