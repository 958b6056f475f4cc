import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.nn.modules import module as modules

from .. import _engine


def _hook(act: Callable[[torch.Tensor], None]) -> Callable[..., None]:
    return lambda _module, _name, tensor: None if tensor is None else act(tensor)


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Build a model whose parameters take no memory; its buffers are real.

    Its initialisation is recorded. `prepare` runs that one parameter at a time, or reads `weights=`
    instead, so no rank ever holds the whole model.
    """
    with (
        modules.register_module_parameter_registration_hook(_hook(_engine.defer)),
        modules.register_module_buffer_registration_hook(_hook(_engine.make_real)),
    ):
        _engine.begin_empty_weights()
        try:
            yield
        finally:
            _engine.end_empty_weights()
