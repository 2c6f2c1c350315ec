"""Python runs this at start-up when its folder is on PYTHONPATH.

It arranges for the probe to attach when torch is imported, and then runs the `sitecustomize`
that it hides, if there is one. It may meet any Python 3, so its syntax is conservative.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

# Under a name of its own, so that it cannot shadow another gpuvitals that the job imports.
_PACKAGE = "_gpuvitals_probe"
_HERE = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: ModuleSpec) -> None:
    module = type(sys)(spec.name)
    module.__spec__, module.__loader__, module.__file__ = spec, spec.loader, spec.origin
    module.__package__ = spec.parent
    if spec.submodule_search_locations is not None:
        module.__path__ = spec.submodule_search_locations
    sys.modules[spec.name] = module
    if spec.loader is not None:
        spec.loader.exec_module(module)


def _restore_hidden_pythonpath() -> None:
    """Puts the image's PYTHONPATH in place of the file in which the chart's policy has saved it."""
    prefix = os.path.join(os.path.dirname(_HERE), "pythonpath.")
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    for saved in [entry for entry in entries if entry.startswith(prefix)]:
        with open(saved, "rb") as file:
            text = os.fsdecode(file.read())
        hidden = text.split(os.pathsep) if text else []
        place = entries.index(saved)
        entries[place : place + 1] = hidden
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
        if saved in sys.path:
            place = sys.path.index(saved)
            sys.path[place : place + 1] = map(os.path.abspath, hidden)


def _watch() -> None:
    folder = os.path.dirname(_HERE)
    source = os.path.join(folder, "__init__.py")
    spec = ModuleSpec(_PACKAGE, SourceFileLoader(_PACKAGE, source), origin=source)
    spec.submodule_search_locations = [folder]
    _execute(spec)
    sys.modules[_PACKAGE].watch()


def _run_hidden_sitecustomize() -> None:
    paths = [os.path.abspath(path) for path in sys.path]
    after = paths.index(_HERE) + 1 if _HERE in paths else 0
    spec = PathFinder.find_spec("sitecustomize", [path for path in paths[after:] if path != _HERE])
    if spec is not None:
        _execute(spec)


try:
    _restore_hidden_pythonpath()
except OSError as error:
    sys.stderr.write("gpuvitals: the image's PYTHONPATH is lost: " + repr(error) + "\n")
if sys.version_info >= (3, 9) and _PACKAGE not in sys.modules:
    try:
        _watch()
    except Exception as error:
        sys.stderr.write("gpuvitals: the probe is off: " + repr(error) + "\n")
_run_hidden_sitecustomize()
