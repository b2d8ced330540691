"""What requests change in their logits before sampling: penalties, biases, bans and masks."""
