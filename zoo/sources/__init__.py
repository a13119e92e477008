"""What a SOURCE stands for."""
