"""Acts on a module if and when the script imports it."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

Adaptation = Callable[[Any], None]


class ImportWatcher:
    def __init__(self, adaptations: Mapping[str, Adaptation], on_any_import: Callable[[], None]) -> None:
        self._waiting = dict(adaptations)
        self._on_any_import = on_any_import

    def install(self) -> None:
        for name in [name for name in self._waiting if name in sys.modules]:
            self._waiting.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        self._on_any_import()
        if name not in self._waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                self._adapt_after_loading(spec.loader, name)
                return spec
        return None

    def _adapt_after_loading(self, loader: Any, name: str) -> None:
        load = getattr(loader, "exec_module", None)
        if load is None:
            return

        def load_and_adapt(module: Any) -> None:
            load(module)
            if module.__name__ == name and name in self._waiting:
                self._waiting.pop(name)(module)

        loader.exec_module = load_and_adapt
