"""Defaults that depend on the data and the weights. Anything that the user sets wins over them."""

from cafenet.data.sets import Data
from cafenet.recipes.reading import Flat

_SMALL_IMAGE = 64
_LEAST_STEPS_PER_EPOCH = 8


def suited_defaults(data: Data, pretrained: bool) -> Flat:
    side = min(data.shape[-2:], default=1)
    batch_size = min(128, max(8, len(data.train) // _LEAST_STEPS_PER_EPOCH))
    defaults: Flat = {
        "augment.crop": side // 8,
        "supernet.batch_size": batch_size,
        "retrain.batch_size": batch_size,
    }
    if side > _SMALL_IMAGE:
        defaults |= {"model": "torchvision:resnet18", "search.batch_size": 64}
    if pretrained:
        defaults |= {
            "supernet.lr": 0.02,
            "supernet.epochs": 10,
            # With one stage, the uniform rival inherits from the same supernet as the winner.
            "search.stages": 1,
            "retrain.inherit": True,
            "retrain.lr": 0.02,
            "retrain.epochs": 15,
        }
    return defaults
