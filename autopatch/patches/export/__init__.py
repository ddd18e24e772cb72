"""torch.export: loading from several threads."""
