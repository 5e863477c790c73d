"""Models by name: our own small-image networks, torchvision's, timm's, or the user's file."""

from cafenet.zoo.sources import create_model

__all__ = ["create_model"]
