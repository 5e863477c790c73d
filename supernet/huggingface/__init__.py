"""What a cut must keep true of Hugging Face models: their configs, adapters and folders."""
