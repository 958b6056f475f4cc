"""Importing this lets higher-order operators, such as `flex_attention`, skip the engine's key.

They have a dispatcher of their own, in Python, which knows of no fallback. The operators that they
run are intercepted like any others.
"""

import torch

from .. import _engine

_KEY = torch._C._dispatch_key_parse(_engine.INTERCEPT_KEY)
torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
for _operator in torch._ops._higher_order_ops.values():
    _operator.fallthrough(_KEY)
