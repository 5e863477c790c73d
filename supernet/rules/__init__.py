"""One small rule per kind of operation. Importing the modules fills the table."""

from supernet.rules import attention, indexing, layers, pointwise, shapes
from supernet.rules.operation import RULES

__all__ = ["RULES", "attention", "indexing", "layers", "pointwise", "shapes"]
