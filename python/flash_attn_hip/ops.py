"""Import this before you load an exported program: it registers the PyTorch operators.

Any call on a tensor does that too. Their schemas are not a part of the stable interface.
"""

from ._torch import autograd as _autograd  # noqa: F401
