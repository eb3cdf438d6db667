"""LoRA adapters: reading what PEFT saved, and holding each rank's slices of the adapters' factors."""
