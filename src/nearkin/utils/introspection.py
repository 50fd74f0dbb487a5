"""Keeps internal members out of the completion lists of public objects."""

from collections.abc import Callable


def hide_members[Class: type](*names: str) -> Callable[[Class], Class]:
    """Omit `names`, which only nearkin's own packages use, from `dir` of a class's instances."""

    def decorate(public_class: Class) -> Class:
        def list_members(self: object) -> list[str]:
            members = super(public_class, self).__dir__()  # type: ignore[arg-type]
            return [name for name in members if name not in names]

        public_class.__dir__ = list_members  # type: ignore[assignment]
        return public_class

    return decorate
