"""The one training loop, the steps that it can take, and what it runs on."""
