"""What the end-to-end tests share: the running program, checkpoints and the reference."""
