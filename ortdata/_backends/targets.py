from ortdata._backends.portable.passes import PORTABLE  # noqa: F401
