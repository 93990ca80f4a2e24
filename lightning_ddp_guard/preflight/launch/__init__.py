"""Running the user's script in child processes: their Trainer, their process group and their end."""
