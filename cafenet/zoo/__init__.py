"""Models by name: our own, torchvision's, timm's, Hugging Face's, or the user's.

torchvision takes a second to import, so only the functions that need it do.
"""

from cafenet.zoo.sources import create_model

__all__ = ["create_model"]
