"""Treats denormal numbers as zero while the runtime works, and only then.

Moments and weights that get no gradient decay into denormals, which x86 processors take some
hundred times as long over. On Arm the runtime's pool cannot flush them, so its operators keep them
on every thread alike. The native kernels flush for themselves.
"""

from contextlib import nullcontext
from typing import Any

from ortdata._system import is_x86, x86_flushing_denormals

# Flushes in this thread, and puts its mode back afterwards, whoever changed it.
flushing_denormals: Any = x86_flushing_denormals if is_x86() else nullcontext


def flush_in_pool(options: Any) -> None:
    """Make the pool's threads flush denormals, so that a result does not depend on the thread.

    The option may also change the thread that makes the session, for good. So make the session
    inside `flushing_denormals`.
    """
    if is_x86():
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
