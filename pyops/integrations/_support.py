"""How the engines' plug-ins refuse an option, and warn of a version."""

import functools
import warnings


def refuse(what: str, unsupported: dict[str, object]) -> None:
    """Names each key whose value is true."""
    if names := [name for name, is_on in unsupported.items() if is_on]:
        raise ValueError(f"{what} does not support {'; '.join(names)}")


@functools.cache
def check_version(engine: str, found: str, *tested: str) -> None:
    """Warns once of an untested version. A tested one of two numbers, such as "0.26", stands for its whole series."""
    if found not in tested and ".".join(found.split(".")[:2]) not in tested:
        warnings.warn(f"pyops is tested with {engine} {' and '.join(tested)}, and this is {found}", stacklevel=2)
