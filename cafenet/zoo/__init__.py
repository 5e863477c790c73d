"""Models by name: our own small-image networks, torchvision's, timm's, or the user's file.

torchvision takes a second to import, so only the functions that need it do.
"""

from cafenet.zoo.sources import create_model

__all__ = ["create_model"]
