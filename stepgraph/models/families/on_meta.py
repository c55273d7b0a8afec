"""Building another library's modules without memory for their weights."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Move this thread's new parameters to the meta device.

    `torch.device("meta")` would also discard buffers, such as RoPE's frequencies.
    """
    thread = threading.get_ident()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(on_meta):
        yield
