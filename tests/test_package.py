"""The shape of the package: its imports, its layers and its public signatures."""

import ast
import graphlib
import inspect
from pathlib import Path

import keras
import pytest

import tfdist
from tests.support import run_python

PACKAGE = Path(tfdist.__file__).parent
# Each may import only from those after it.
LAYERS = ["__main__", "cli", "survival", "tables", "run_folder", "deephit_settings", "stopping"]
LAYERS += ["__init__", "api", "training"]
LAYERS += ["engines", "model", "data"]
LAYERS += ["cluster", "planning", "hardware", "packing", "yaml_file", "errors"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers_and_never_into_keras_src():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = (
            [*LAYERS[LAYERS.index("survival") : LAYERS.index("training")], "errors"]
            if layer == "survival"
            else LAYERS[LAYERS.index(layer) :]
        )
        for name in imports(path):
            assert not name.startswith("keras.src"), f"{path} imports {name}"
            top, target, *_ = [*name.split("."), "__init__"]
            if top == "tfdist":
                assert (target if target in LAYERS else "__init__") in allowed, (
                    f"{path} imports {name}"
                )


def test_no_modules_import_one_another_in_a_circle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {each for name in imports(path) for each in (name, name.rpartition(".")[0])}
        for module, path in paths.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= paths.keys()


def test_importing_tfdist_loads_no_framework():
    printed = run_python(
        """
        import sys, tfdist
        print(sorted({"keras", "tensorflow", "jax", "numpy", "pandas"} & sys.modules.keys()))
        """
    )
    assert printed == "[]\n"


@pytest.mark.parametrize("first", ["keras", "tfdist"])
def test_neither_importing_tfdist_nor_a_call_replaces_anything(first):
    code = f"""
        import sys, warnings

        def of_python():
            hooks = sys.exit, sys.excepthook, warnings.showwarning
            return [*hooks, *(each for each in sys.meta_path if "tfdist" in repr(each))]

        def of_keras():
            kinds = keras.Model, keras.Variable, keras.losses.Loss, keras.Optimizer, keras.Metric
            owners = {{owner for kind in kinds for owner in kind.__mro__}}
            found = {{(o, name): value for o in owners for name, value in vars(o).items()}}
            return {{key: value for key, value in found.items() if callable(value)}}

        python = of_python()
        import {first}
        import keras, numpy
        stock = of_keras()
        import tfdist
        assert of_python() == python and of_keras() == stock
        assert all("tfdist" not in getattr(getattr(each, "__code__", None), "co_filename", "")
                   .split("site-packages")[-1] for each in stock.values())
        with tfdist.lazy():
            model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(40)])
        model.compile("sgd", "mse")
        tfdist.fit(model, numpy.ones((4, 40)), numpy.ones((4, 40)), verbose=0)
        after = of_keras()
        print(of_python() == python, [key for key in after if after[key] is not stock.get(key)])
        """
    assert run_python(code) == "True []\n"


def nodes(kind):
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, kind):
                yield path.relative_to(PACKAGE).as_posix(), node


def test_only_decide_makes_a_plan():
    def makes_plan(call):
        function = ast.unparse(call.func).rpartition(".")[2]
        if function == "replace" and call.args:
            return ast.unparse(call.args[0]).endswith("plan")
        return function == "Plan"

    assert {path for path, call in nodes(ast.Call) if makes_plan(call)} == {"planning/decide.py"}


def test_no_exception_is_caught_wholesale_to_go_on_without_it():
    def catches_all(kind):
        return kind is None or ast.unparse(kind) in ("Exception", "BaseException")

    found = {
        path
        for path, handler in nodes(ast.ExceptHandler)
        if catches_all(handler.type) and not isinstance(handler.body[-1], ast.Raise)
    }
    found |= {
        path
        for path, call in nodes(ast.Call)
        if ast.unparse(call.func).endswith("suppress") and any(map(catches_all, call.args))
    }
    # These hand the error on: to the reading thread, to all ranks, to the end of a trace,
    # and to the thread that has started a run.
    handing_on = {"data/prefetch.py", "cluster/horovod.py", "engines/tf/survey.py"}
    handing_on |= {"training/runs/pool.py"}
    reporting = {"engines/tf/bridge/trial.py", "cli/_verify.py"}
    assert found - handing_on - reporting == set()


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict"])
def test_the_arguments_are_keras_own_in_order_and_with_its_defaults(name):
    def positional(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(tfdist, name)) == positional(getattr(keras.Model, name))
