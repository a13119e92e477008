"""The process and its job: joining it, staying in step, and settings for the compiler and the CPU."""
