"""The maximal-update parametrisation keeps activations at one scale as a model grows wider."""

from pydoc_data.topics import topics

import pytest
import sweep

TEXT = "".join(topics.values()).encode()


def test_activations_keep_their_scale_only_with_mup():
    narrow = sweep.activation_size(TEXT, 16, mup=True)
    assert sweep.activation_size(TEXT, 256, mup=True) == pytest.approx(narrow, rel=0.3)
    assert sweep.activation_size(TEXT, 256, mup=False) > 5 * narrow


def test_a_sweep_tells_a_good_rate_from_a_tiny_one():
    tiny, good = sweep.losses(TEXT, 16, [1e-5, 0.016], steps=40, mup=True)
    assert good < 3.5 < 5 < tiny
