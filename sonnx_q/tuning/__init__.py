"""What `sonnx-q finetune` does: LoRA on text, and distillation, in one loop that can be resumed."""
