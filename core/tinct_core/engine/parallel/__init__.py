"""How a trainee's gradients are gathered and applied: one file for each strategy."""
