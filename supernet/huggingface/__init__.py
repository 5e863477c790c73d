"""Keep a cut model within what its Hugging Face config can state."""
