from pathlib import Path

import pytest
import yaml

import tfdist
from tfdist.hardware.catalogue import load_catalogue

PACKAGE = Path(tfdist.__file__).parent
OWN = """
devices:
  RTX4090: {kind: GPU, memory: 24 GiB, tflops_float32: 82.6, memory_gb_per_s: 1008}
machines:
  lab: 2xRTX4090
  kaggle-p100: 2 x P100
"""


@pytest.fixture
def own(monkeypatch, tmp_path):
    def own(text):
        (tmp_path / "machines.yaml").write_text(text, encoding="utf-8")
        monkeypatch.setenv("TFDIST_MACHINES", str(tmp_path / "machines.yaml"))
        return load_catalogue()

    return own


def test_every_figure_has_a_source():
    devices = yaml.safe_load((PACKAGE / "hardware/machines.yaml").read_bytes())["devices"]
    figures = [f for device in devices.values() for key, f in device.items() if key != "kind"]
    assert len(figures) > 30
    assert all("http" in f["source"] or f["source"].startswith("Assumed") for f in figures)


def test_a_machine_is_found_by_its_name_or_as_so_many_devices():
    catalogue = load_catalogue()
    named, counted = catalogue.find(" Kaggle-T4x2"), catalogue.find("3 x t4")
    assert (named.count, counted.count, counted.device) == (2, 3, named.device)
    with pytest.raises(tfdist.TfdistError, match='Did you mean "kaggle-p100"'):
        catalogue.find("kagle-p100")


@pytest.mark.parametrize(
    ("product", "entry"),
    [
        ("Tesla T4", "T4"),
        ("Tesla P100-PCIE-16GB", "P100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("NVIDIA H100 80GB HBM3", None),
        ("NVIDIA RTX A1000", None),
        ("Quadro T400", None),
    ],
)
def test_a_gpu_is_found_by_its_drivers_name(own, product, entry):
    catalogue = own(OWN)
    assert catalogue.device_called(product) == catalogue.devices.get(entry)


def test_users_add_machines_and_replace_ours(own):
    catalogue = own(OWN)
    assert catalogue.find("lab").device.memory == 24 * 2**30
    assert [catalogue.find(name).count for name in ("lab", "kaggle-p100", "4xV100")] == [2, 2, 4]


def test_figures_may_be_pasted_from_a_web_page(own):
    assert own(OWN.replace("24 GiB", "24\xa0GiB").replace("GPU", "gpu")) == own(OWN)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("24 GiB", "24", '"memory" must be a size with its unit'),
        ("82.6", "-1", '"tflops_float32" must be a number above 0'),
        ("kind: GPU, ", "", '"kind" must be CPU, GPU or TPU; got nothing'),
        ("memory_gb_per_s", "memory_gb_s", 'Did you mean "memory_gb_per_s"'),
        ("2xRTX4090", "2xRTX", 'machine "lab" is .2xRTX.'),
        ("lab:", "here:", '"here" stands for this machine'),
        ("machines:", "machine:", 'unknown key "machine"'),
    ],
)
def test_a_mistake_in_the_users_file_is_named(own, right, wrong, message):
    with pytest.raises(tfdist.TfdistError, match=message):
        own(OWN.replace(right, wrong))
