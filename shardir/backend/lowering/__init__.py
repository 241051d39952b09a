"""How each op of a rank's program becomes torch.fx nodes."""
