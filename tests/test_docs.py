"""Every block of Python in the manual runs."""

import re
from pathlib import Path

import keras
import pytest

import tfdist
from tests.support import notebook_cells, quick_mlp, regression, run_python

ROOT = Path(__file__).parent.parent
# What each page's code prints. These choose their devices, so each needs a process of its own.
APART = {"docs/interface.md": "tfdist: mirrored on CPU:0, CPU:1 "}
APART["docs/large-models.md"] = "tfdist: sharded on CPU:0"
APART["docs/index.md"] = "tfdist: mirrored on CPU:0, CPU:1 "
APART["docs/mesh.md"] = "tfdist: mesh on CPU:0"
PRINTED = APART | {
    "docs/many-models.md": "Run 2 - epoch 5/5",
    "docs/migrating.md": "Epoch 3/3",
    "README.md": "Time: compile",
    "docs/checkpoints.md": "tfdist: resuming from",
    "docs/kaggle-and-colab.md": "Epoch 50/50",
    "docs/mpirun.md": "Epoch 3/3",
    "docs/planning.md": "kaggle-p100: It does not fit",
    "docs/survival.md": "integrated_brier",
    "docs/survival-keras.md": "Epoch 10/10",
}


def code_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("page", PRINTED)
def test_a_pages_code_runs(page, tmp_path, monkeypatch, capsys):
    if page in APART:
        assert PRINTED[page] in run_python(code_of(page))
        return
    monkeypatch.chdir(tmp_path)
    x, y = regression(8)
    the_readers = {"model": quick_mlp(), "build_and_compile": quick_mlp, "x": x, "y": y}
    code = re.sub(r"/kaggle/(working|input/last-run)", ".", code_of(page))
    exec(code, {"keras": keras, "tfdist": tfdist, **the_readers})
    assert PRINTED[page] in capsys.readouterr().out


def test_no_page_with_code_is_left_out():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert {page.relative_to(ROOT).as_posix() for page in pages if code_of(page)} == set(PRINTED)


def test_the_reference_has_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    public = [f"tfdist.{name}" for name in tfdist.__all__]
    public += [f"tfdist.survival.{name}" for name in dir(tfdist.survival)]
    assert sorted(listed) == sorted(public)


def test_the_two_notebooks_train_deephit_with_the_same_code():
    _, *cells = notebook_cells("deephit_kaggle_t4x2.ipynb")
    assert len(cells) > 3 and cells == notebook_cells("deephit_kaggle_tpu.ipynb")[1:-1]
