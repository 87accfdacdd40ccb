"""`ORTTrainer`: its options, its step, and saving and restoring its state."""
